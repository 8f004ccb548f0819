"""Ties the ledger to the scheduler's steps: a verdict for each, agreed, reported and acted on."""

import collections
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvwatch.core.findings import CROSS_REQUEST, Kind
from kvwatch.core.reports import FAILED, PASSED, Check, Gauge
from kvwatch.core.text import printable
from kvwatch.detectors import foreign_page
from kvwatch.detectors.evidence import Page, Violation
from kvwatch.engine_hooks.buffers import PagedBuffers
from kvwatch.engine_hooks.compat import paging
from kvwatch.engine_hooks.inspection import GRACE_S
from kvwatch.engine_hooks.ledger import holders, repair
from kvwatch.engine_hooks.ledger.agreement import Agreement
from kvwatch.engine_hooks.ledger.books import Books
from kvwatch.engine_hooks.ledger.holders import Holder
from kvwatch.engine_hooks.ledger.inquiry import Inquiry
from kvwatch.engine_hooks.ledger.seals import Seals
from kvwatch.engine_hooks.ledger.table import PREVIOUS, Evidence
from kvwatch.engine_hooks.reporter import Reporter
from kvwatch.engine_hooks.stream import Pending, Stream

# Reaches the client, so it says nothing of the cause.
CLIENT_ERROR = "the request's KV cache could not be verified"
_REPEAT_S = 60.0
_TIMED_STEPS = 64


@dataclass(frozen=True, kw_only=True)
class WardenSetup:
    allocator: Any
    tree_cache: Any
    agreement: Agreement
    # On prefill a request is failed through its stamp, so that its transfer ends in good order.
    hands_off: bool
    side_stream: Stream
    # Given, pages are zeroed in these as they are freed.
    scrubbed: PagedBuffers | None
    after_forward: Callable[[], None]


@dataclass(frozen=True)
class _Verdict:
    step: int
    flag: Pending
    evidence: list[Evidence]


def _vote_for(fault: Kind | None) -> int:
    return 1 + CROSS_REQUEST.index(fault) if fault else 0


class Warden:
    def __init__(
        self,
        setup: WardenSetup,
        books: Books,
        seals: Seals | None,
        reporter: Reporter,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.books = books
        # After an error the books may be wrong, so nothing more is concluded from them.
        self.broken = False
        self.step = 0
        self._setup = setup
        self._seals = seals
        self._reporter = reporter
        self._clock = clock
        self._verdicts: collections.deque[_Verdict] = collections.deque()
        self._failed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wants_purge = False
        # While set, frees are those of failed requests, and the free list is mended after them.
        self._containing = False
        self._last_read: Pending | None = None
        self._is_mapped = True
        self._owes_scrub = False
        self._timed_since: float | None = None
        if seals:
            reporter.gauges[Gauge.LATE_WRITE_DELAY_STEPS.value] = seals.delay_steps

    # The allocator

    def freed(self, page_ids: list[torch.Tensor]) -> None:
        pages = self.books.table.bounded(page_ids[0] if len(page_ids) == 1 else torch.cat(page_ids))
        if self._containing or not len(pages):
            return
        self.books.freed(pages)
        if self._is_mapped and (scrubbed := self._setup.scrubbed):
            self._setup.after_forward()
            scrubbed.zero_on_device(pages)
            self._last_read = self.books.bridge.fetch(pages[0])

    def cleared(self, pages: int) -> None:
        if pages != self.books.table.pages:
            raise ValueError("the pool has changed its size")
        self.books.cleared()
        self._scrub_all()

    def unmapping(self) -> None:
        """The engine is about to give the pool's memory back. Touching it then kills the GPU."""
        self._is_mapped = False
        self.offering()

    def mapped(self) -> None:
        self._is_mapped = True
        if self._owes_scrub:
            self._scrub_all()

    def _scrub_all(self) -> None:
        self._owes_scrub = not self._is_mapped
        if self._is_mapped and (scrubbed := self._setup.scrubbed):
            self._setup.after_forward()
            scrubbed.zero_all()
            self._last_read = self.books.bridge.fetch(self.books.table.cells[0, 0])

    def offering(self) -> None:
        """RDMA follows no stream, so no page is offered while a scrub or last check is queued.

        The engine has just read the page ids back through that same stream, so this seldom waits.
        """
        if self._last_read:
            self._last_read.result()
            self._last_read = None

    # Requests

    def reserved(self, req: Any, prefix: int) -> None:
        holder = self.books.take(req, prefix, req.kv.kv_committed_len, written=False)
        if holder and self._seals:
            self._seals.adopted(holder, prefix // self.books.table.page_size)

    def arrived(self, req: Any, missing_tokens: int = 0, *, settled: bool = True) -> None:
        """Its KV has been transferred or restored. Unless `settled`, some may still be landing."""
        if not self.broken and (holder := self.books.holders.get(req)):
            holder.written = holder.tokens - missing_tokens
            holder.reported = missing_tokens > 0  # by the gate
            holder.seal_after = 0 if settled else self._clock() + GRACE_S

    def verified(self, req: Any) -> None:
        """Its checksum has passed. It may now wait long for its first step."""
        if not self.broken and self._seals and (holder := self.books.holders.get(req)):
            self._seals.arrived(holder)

    def caching(self, req: Any) -> None:
        """The prefix cache may now swap the request's pages for equal ones, and free its own."""
        if self.books.sharing and (holder := self.books.holders.get(req)):
            self.books.loosen(holder)

    def cached(self, req: Any) -> None:
        if (holder := self.books.holders.get(req)) and holder.binding is None:
            self.books.catch_up()
            self.books.bind(holder, holder.page_count)

    def handed_off(self, req: Any) -> None:
        """Prefill's ranks vote once more as a request ends: its transfer outlasts its steps."""
        if self._setup.hands_off:
            fault = self.fault_of(req) if self._reporter.mode.blocks else None
            (vote,) = self._setup.agreement.combine([_vote_for(fault)])
            if vote:
                self._fail(req, CROSS_REQUEST[vote - 1])

    def releasing(self, req: Any) -> None:
        holder = self.books.holders.get(req)
        if holder is None:
            if reason := holders.exemption(req):
                self._reporter.count_checks({Check.OWNERSHIP: reason})
            return
        if self._setup.hands_off:
            self._report_holder(holder, blocked=holder.failed is not None)
        pages = self.books.release(req)
        self._reporter.count_checks({Check.OWNERSHIP: FAILED if holder.reported else PASSED})
        self._containing |= holder.failed is not None
        if self._seals and not holder.reported:
            self._seals.ending(holder, pages)
            self._last_read = self.books.bridge.fetch(self.books.table.cells[0, 0])

    def previous_owner(self, req: Any, position: int) -> str | None:
        """Who last had the page at this position. For findings only, as it waits for the device."""
        if self.broken or (holder := self.books.holders.get(req)) is None:
            return None
        number = position // self.books.table.page_size
        cells = self.books.table.read(self.books.row(holder, number, number + 1))
        return self._name(int(cells[0, PREVIOUS])) if len(cells) else None

    def fault_of(self, req: Any) -> Kind | None:
        """What a handoff's stamp must say. It does not wait."""
        holder = self.books.holders.get(req)
        if holder is None or self.broken:
            return None
        return holder.failed or (holder.violation.kind if holder.violation else None)

    def fault_after_sending(self, req: Any) -> Kind | None:
        """The same for a transfer worker, which reads pages after the last step's verdict."""
        holder = self.books.holders.get(req)
        if self.broken or holder is None or (binding := holder.binding) is None:
            return self.fault_of(req)
        table = self.books.table

        def first_lost(_upload: Any) -> torch.Tensor:
            return (binding.pages * binding.lost(table.read(binding.pages))).max()

        lost = self._setup.side_stream.submit(first_lost).result()
        # The binding is dropped before the engine frees anything of its own accord.
        if lost and holder.binding is binding and holder.violation is None:
            with torch.cuda.device_of(table.cells):  # type: ignore[no-untyped-call]
                holder.violation = foreign_page.detect(Page(*table.cells[lost].tolist()))
        self._report_holder(holder)
        return self.fault_of(req)

    # Steps

    def launching(self, batch: Any) -> None:
        """Runs before the forward pass is enqueued, so its verdict is in before its result."""
        books, seals = self.books, self._seals
        self.step += 1
        if batch.forward_mode.is_decode():
            has_newcomer = books.decode(batch.reqs, batch.seq_lens_cpu.tolist())
        else:
            has_newcomer, new = False, [req not in books.holders for req in batch.reqs]
            books.extend(batch.reqs, batch.prefix_lens, batch.extend_lens)
            for req, prefix, is_new in zip(batch.reqs, batch.prefix_lens, new, strict=True):
                if seals and is_new and (holder := books.holders.get(req)):
                    seals.adopted(holder, prefix // books.table.page_size)
        if seals:
            seals.step(batch.reqs, has_newcomer=has_newcomer)
            if self.step % _TIMED_STEPS == 0:
                self._time_steps(seals)
        self._ask()

    def judging(self, batch: Any, step: int) -> None:
        """Runs before a result is used. Whatever goes wrong, it votes, or the other ranks hang."""
        reqs = batch.reqs
        votes = bytearray(len(reqs) + 1)
        try:
            if not self.broken:
                self._hear(step)
                if self.books.doomed or self._wants_purge:
                    self._vote(reqs, votes)
        finally:
            self._agree(reqs, votes)

    def idle(self) -> None:
        """With no step to carry them, verdicts are fetched here, before the engine's own audit."""
        self._timed_since = None
        self._ask()
        self._hear(self.step)

    def streaming(self, reqs: Sequence[Any]) -> None:
        for req in reqs if self._failed else ():
            if req in self._failed and req.finished():
                paging.withhold_output(req, CLIENT_ERROR)
                self._failed.remove(req)

    def settle(self) -> None:
        """Once the failed requests' pages are back, drop the cache and mend the free list."""
        setup = self._setup
        if not self._containing or paging.is_grouping_frees(setup.allocator):
            return
        try:
            paging.evict_all(setup.tree_cache, self.books.table.pages * self.books.table.page_size)
        finally:
            self._containing = False
        if not self.broken:
            self._mend()

    def _ask(self) -> None:
        table = self.books.table
        if table.evidence:
            evidence, table.evidence = table.evidence, []
            flag = torch.cat([item.suspicious for item in evidence]).any()
            self._verdicts.append(_Verdict(self.step, self.books.bridge.fetch(flag), evidence))

    def _hear(self, step: int) -> None:
        verdicts, table = self._verdicts, self.books.table
        while verdicts and verdicts[0].step <= step:
            if not verdicts[0].flag.result():
                verdicts.popleft()
                continue
            self.books.catch_up()
            evidence = [item for verdict in verdicts for item in verdict.evidence] + table.evidence
            verdicts.clear()
            table.evidence = []
            self._inquire(evidence)

    def _inquire(self, evidence: list[Evidence]) -> None:
        outcome, reporter = Inquiry(self.books).run(evidence), self._reporter
        for page, ended, violation in outcome.overwritten:
            self._wants_purge = reporter.mode.blocks
            if ended:
                self.books.doom(ended, violation)
                self._report_holder(ended, blocked=False)
            elif reporter.is_due(Kind.LATE_WRITE.value, _REPEAT_S):  # each sweep finds it again
                self._report(violation, self._name(page[0]), blocked=False)
        for violation in outcome.double_frees[:1]:
            self._report(violation, None, blocked=False)
            self.books.is_troubled = True
            if reporter.mode.blocks:
                self._mend()

    def _vote(self, reqs: Sequence[Any], votes: bytearray) -> None:
        blocks = self._reporter.mode.blocks
        votes[-1], self._wants_purge = self._wants_purge and blocks, False
        for place, req in enumerate(reqs):
            # With overlap, a request that has ended runs one more step, which nobody reads.
            if req in self.books.doomed and not (req.finished() or req.is_retracted):
                holder = self.books.holders[req]
                self._report_holder(holder)
                if blocks and holder.violation and holder.failed is None:
                    votes[place] = _vote_for(holder.violation.kind)

    def _agree(self, reqs: Sequence[Any], votes: Sequence[int]) -> None:
        """If another rank has died, this one's own votes still hold for the result in hand."""
        try:
            votes = self._setup.agreement.combine(votes)
        finally:
            if votes.count(0) < len(votes):
                self._containing |= bool(votes[-1])
                for req, vote in zip(reqs, votes, strict=False):
                    if vote:
                        self._fail(req, CROSS_REQUEST[vote - 1])

    def _fail(self, req: Any, kind: Kind) -> None:
        self._failed.add(req)
        if holder := self.books.holders.get(req):
            holder.failed = kind
        if not self._setup.hands_off:
            paging.end_request(req, CLIENT_ERROR)

    def _mend(self) -> None:
        allocator = paging.page_allocator(self._setup.allocator)
        self.freed([repair.mend_free_list(allocator, self.books)])
        self.books.is_troubled = False

    def _time_steps(self, seals: Seals) -> None:
        now, since = self._clock(), self._timed_since
        self._timed_since = now
        if since is not None:
            delay_s = seals.delay_steps * (now - since) / _TIMED_STEPS
            self._reporter.gauges[Gauge.LATE_WRITE_DELAY_SECONDS.value] = delay_s

    def _name(self, serial: int) -> str | None:
        name = self.books.names.get(serial)
        return None if name is None else printable(name)

    def _report_holder(self, holder: Holder, *, blocked: bool = True) -> None:
        if holder.violation and not holder.reported:
            holder.reported = True
            blocked &= self._reporter.mode.blocks
            self._report(holder.violation, printable(holder.req.rid), blocked=blocked)

    def _report(self, violation: Violation, request_id: str | None, *, blocked: bool) -> None:
        self._reporter.report(
            violation.kind,
            violation.detail,
            request_id=request_id,
            previous_owner=self._name(violation.other),
            blocked=blocked,
            counts=violation.counts,
            pages=violation.pages,
        )
