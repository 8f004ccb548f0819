"""Checks that a page which leaves the device comes back as the same page.

A cached page takes its label along: call `leaving` as its copy to the host is queued. For its way
back call `returning`, then `started` once the copy is enqueued, and `needed` before anything reads
it. A request that leaves whole has only its seals kept: `keep`, and then `restored`.
"""

import collections
import itertools
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from kvwatch.core.reports import FAILED, PASSED, UNSEALED, Check
from kvwatch.detectors.device import streams
from kvwatch.detectors.device.digest import Digester
from kvwatch.detectors.interface import Ids, Int64s, Seq, Sink
from kvwatch.detectors.ledger import rules
from kvwatch.detectors.ledger.host_pages import LABEL_OWNER, LABEL_SEAL, LABEL_WRITTEN, HostPages
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_table import (
    OWNER,
    PREFIX_HASH,
    SEAL,
    STRANGER,
    WRITTEN,
)
from kvwatch.detectors.ledger.seals import Seals, seal_of
from kvwatch.detectors.ledger.sequences import SequenceState

_NOT_NEEDED, _NEEDED_NEXT = float("inf"), -1.0


@dataclass
class _Queued:
    host: HostPages
    host_pages: Int64s
    pages: torch.Tensor
    generations: torch.Tensor
    labels: torch.Tensor
    is_sealed: bool


@dataclass
class _Started:
    load: _Queued
    # The engine's number for the copy, which it may use again later.
    ticket: int
    found: torch.Tensor
    is_wrong: streams.Pending
    needed_by_step: float = _NOT_NEEDED


class Copies:
    def __init__(self, tracker: OwnershipTracker, seals: Seals | None, sink: Sink) -> None:
        self.hosts: list[HostPages] = []
        self.in_flight = collections.deque[_Started]()
        self._tracker = tracker
        self._table = tracker.table
        self._seals = seals
        self._sink = sink
        self._queued: list[_Queued] = []
        # The engine's stream reads these after the scheduler's would have reused their memory.
        self._borrowed = collections.deque[tuple[streams.Pending, object]]()
        self._kept = weakref.WeakKeyDictionary[Seq, torch.Tensor]()

    def cleared(self) -> None:
        self._queued.clear()
        self._borrowed.extend((started.is_wrong, started) for started in self.in_flight)
        self.in_flight.clear()

    # Cached pages

    def leaving(self, slots: torch.Tensor, stream: object) -> tuple[torch.Tensor, streams.Pending]:
        """Their labels. The engine copies them behind `stream`, which may still be writing them."""
        self._tracker.flush_pending()
        pages = self._pages_of(slots)
        page = self._table.read(pages)
        with streams.following(stream):
            found = self._seals_now(pages)
            labels = torch.stack([page.owner, page.written, page.prefix_hash, page.identity, found])
            is_spoilt = (page.seal != found).logical_and_(page.seal) | (page.held < 1)
            labels[LABEL_OWNER].masked_fill_(is_spoilt, STRANGER)
            labels[LABEL_WRITTEN].masked_fill_(is_spoilt, 0)
            arrived, arrival = self._tracker.bridge.download(labels.T.contiguous())
        while self._borrowed and self._borrowed[0][0].ready():
            self._borrowed.popleft()
        self._borrowed.append((arrival, (pages, page)))
        return arrived, arrival

    def returning(self, slots: torch.Tensor, host: HostPages, host_pages: Int64s) -> None:
        """Until the copy has `started`, the pages count as unwritten."""
        self._tracker.flush_pending()
        table, pages, known = self._table, self._pages_of(slots), host.labels(host_pages)
        labels = self._tracker.bridge.upload(known)
        table.raise_generations(pages)
        page = table.read(pages)
        # Only a wrong free puts a page that is in use on the free list.
        self._tracker.suspect(page.readers > 0)
        page.cells[:, OWNER], page.cells[:, WRITTEN:] = labels[:, LABEL_OWNER], 0
        page.cells[:, PREFIX_HASH:SEAL] = labels[:, LABEL_WRITTEN + 1 : LABEL_SEAL]
        table.cells.index_copy_(0, pages, page.cells)
        is_sealed = bool(known[:, LABEL_SEAL].all())
        self._queued.append(_Queued(host, host_pages, pages, page.generation, labels, is_sealed))

    def started(self, ticket: int, stream: object) -> None:
        """The engine has enqueued all `returning` copies on `stream`, where they are then read."""
        loads, self._queued = self._queued, []
        for load in loads:
            self._table.columns[WRITTEN].index_copy_(0, load.pages, load.labels[:, LABEL_WRITTEN])
        with streams.following(stream if loads else None):
            for load in loads:
                found, expected = self._seals_now(load.pages), load.labels[:, LABEL_SEAL]
                is_wrong = self._tracker.bridge.fetch(
                    (found != expected).logical_and_(expected).any()
                )
                self.in_flight.append(_Started(load, ticket, found, is_wrong))

    def loading(self) -> list[torch.Tensor]:
        """The pages that a copy from the host may still be writing."""
        return [load.pages for load in (*self._queued, *(s.load for s in self.in_flight))]

    def needed(self, ticket: int | None = None) -> None:
        """The next step reads what this copy and those before it bring. None stands for all."""
        latest_first = itertools.dropwhile(
            lambda started: ticket not in (None, started.ticket), reversed(self.in_flight)
        )
        for started in latest_first:
            if started.needed_by_step == _NOT_NEEDED:
                started.needed_by_step = _NEEDED_NEXT

    def step_begins(self, step: int) -> None:
        for started in self.in_flight:
            if started.needed_by_step == _NEEDED_NEXT:
                started.needed_by_step = step

    def collect(self, step: int) -> bool:
        """Returns whether it has left evidence. It waits only for what this step has read."""
        has_evidence = False
        while self.in_flight and (
            0 <= self.in_flight[0].needed_by_step <= step or self.in_flight[0].is_wrong.ready()
        ):
            has_evidence |= self._land(self.in_flight.popleft())
        return has_evidence

    def _land(self, started: _Started) -> bool:
        load, table, may_be_wrong = started.load, self._table, started.is_wrong.result()
        page, is_wrong = table.read(load.pages), False
        # A page that has been freed since may have been read after its next owner wrote to it.
        is_current = page.generation == load.generations
        table.columns[SEAL].index_copy_(0, load.pages, started.found.where(is_current, page.seal))
        authors = load.labels[:, LABEL_OWNER].masked_fill(
            load.labels[:, LABEL_OWNER] == 0, STRANGER
        )
        has_arrived = is_current
        if may_be_wrong:
            event = rules.Load(
                page, load.pages, load.labels[:, LABEL_SEAL] * is_current, started.found
            )
            self._tracker.check(event)
            wrong = rules.mask(event)
            # For those who have yet to be bound to them.
            table.columns[OWNER].index_fill_(0, load.pages[wrong], STRANGER)
            table.columns[WRITTEN].index_fill_(0, load.pages[wrong], 0)
            is_wrong, has_arrived = bool(wrong.any()), is_current & ~wrong
            if self._sink.blocks:
                load.host.discard(load.host_pages[np.flatnonzero(wrong.cpu())])
        self._tracker.authors.enter(load.pages, (authors * has_arrived)[:, None])
        if self._seals:
            outcome = FAILED if is_wrong else PASSED if load.is_sealed else UNSEALED
            self._sink.count_checks({Check.HOST_SEALS: outcome})
        return is_wrong

    # Whole requests

    def keep(self, seq: Seq, seals: torch.Tensor) -> None:
        """Of its first pages, which are to be restored into others."""
        self._kept[seq] = seals

    def keep_from(self, seq: Seq, host: Digester, host_pages: Ids) -> None:
        """The same for pages that have so far only been on the host, laid out as on the device."""
        if self._seals and len(host_pages):
            pages = torch.from_numpy(host.buffers.bounded(host_pages))
            self.keep(seq, self._tracker.bridge.upload(seal_of(host.seals(pages)).numpy()))

    def restored(self, state: SequenceState) -> None:
        seals, state.restored = self._kept.pop(state.seq, None), None
        if seals is not None and (count := min(len(seals), state.page_count)):
            state.restored = (self._tracker.listed(state, 0, count), seals[:count])

    def check_restored(self, state: SequenceState) -> None:
        """At its first step, as only then is the copy sure to have ended."""
        restored, state.restored = state.restored, None
        if restored and state.binding:
            filled, seals = restored
            pages = state.binding.pages[: len(seals)].long()
            # The prefix cache may have swapped some for its own, whose last bits may differ.
            expected = seals[: len(pages)] * (filled[: len(pages)] == pages)
            page, found = self._table.read(pages), self._seals_now(pages)
            self._tracker.check(rules.Load(page, pages, expected, found))

    def _pages_of(self, slots: torch.Tensor) -> torch.Tensor:
        return self._table.pages_of(slots[:: self._tracker.spec.slots_per_page])

    def _seals_now(self, pages: torch.Tensor) -> torch.Tensor:
        return self._seals.now(pages) if self._seals else torch.zeros_like(pages).int()
