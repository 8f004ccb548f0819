"""Works out who is harmed, once the device has flagged something. This does wait for the device.

A flag is only a suspicion. A request is doomed by what its own pages show, so that a path of the
engine's that the ledger does not know costs an inquiry, and not a finding.
"""

import collections
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from kvwatch.core.page_maps import PageMap
from kvwatch.detectors import (
    cache_identity,
    double_free,
    foreign_page,
    late_write,
    request_mismatch,
    unwritten_pages,
)
from kvwatch.detectors.evidence import Page, Violation
from kvwatch.engine_hooks.ledger.books import Books
from kvwatch.engine_hooks.ledger.holders import Holder
from kvwatch.engine_hooks.ledger.table import (
    GENERATION,
    OWNER,
    READERS,
    WRITTEN,
    Adoption,
    Evidence,
    Rebinding,
    Release,
    SealCheck,
)

_Array = npt.NDArray[Any]


@dataclass
class Outcome:
    """What concerns no live request. The rest is in each holder's `violation`."""

    double_frees: list[Violation] = field(default_factory=list)
    # An overwritten page's owner and generation, the request that ended on it, and the violation.
    overwritten: list[tuple[tuple[int, int], Holder | None, Violation]] = field(
        default_factory=list
    )


def _host(tensor: torch.Tensor) -> _Array:
    return tensor.cpu().numpy()


def _page(cells: _Array) -> Page:
    return Page(*cells.tolist())


def _counted(violation: Violation | None, pages: int) -> Violation | None:
    return violation and dataclasses.replace(violation, counts={"pages": pages})


def _placed(violation: Violation | None, faulty: _Array) -> Violation | None:
    """`faulty` has an entry for each of a request's pages, in order."""
    places = np.flatnonzero(faulty).tolist()
    counted = _counted(violation, len(places))
    return counted and dataclasses.replace(counted, pages=PageMap.of(len(faulty), places))


class Inquiry:
    def __init__(self, books: Books) -> None:
        self._books = books
        books.catch_up()
        for holder in list(books.holders.values()):
            if holder.row != holder.req.kv.req_pool_idx:
                books.forget(holder)
        self._cells = _host(books.table.cells)
        self._pages = {h: _host(books.held_pages(h)) for h in books.holders.values()}

    def run(self, evidence: Iterable[Evidence]) -> Outcome:
        outcome = Outcome()
        for item in evidence:
            if not (flagged := np.flatnonzero(_host(item.suspicious))).size:
                continue
            if isinstance(item, Adoption):
                self._judge_adoption(item, flagged)
            elif isinstance(item, Rebinding):
                page, generation = (
                    _page(_host(item.cells[flagged[0]])),
                    item.generations[flagged[0]],
                )
                lost = foreign_page.detect(page, generation=int(generation))
                self._books.doom(item.holder, _placed(lost, _host(item.suspicious)))
            elif isinstance(item, Release):
                self._judge_release(item, flagged, outcome)
            elif isinstance(item, SealCheck):
                self._judge_seals(item, flagged, outcome)
        for holder in self._pages:
            self._judge_holder(holder)
        self.recount_readers()
        return outcome

    def recount_readers(self) -> _Array:
        table = self._books.table
        held = np.concatenate([np.zeros(0, dtype=np.int64), *self._pages.values()])
        readers = np.bincount(held, minlength=table.pages + 1)
        table.columns[READERS].copy_(torch.from_numpy(readers))
        return readers

    def _judge_adoption(self, item: Adoption, flagged: _Array) -> None:
        holder, at = item.holder, int(flagged[0])
        page = _page(_host(item.cells[at]))
        lineage = None if item.lineages is None else int(item.lineages[at])
        violation = (
            foreign_page.detect_in_cache(page)
            or request_mismatch.detect_in_cache(page, lineage)
            or unwritten_pages.detect_in_cache(page, self._books.table.page_size)
            or cache_identity.detect(page, holder.identity)
        )
        self._books.doom(holder, _placed(violation, _host(item.suspicious)))

    def _judge_release(self, item: Release, flagged: _Array, outcome: Outcome) -> None:
        pages, before = _host(item.pages), _host(item.before)
        times = collections.Counter(pages.tolist())
        found = {
            pages[at]: double_free.detect(_page(before[at]), times[pages[at]]) for at in flagged
        }
        twice = [violation for violation in found.values() if violation]
        if violation := _counted(twice[0], len(twice)) if twice else None:
            outcome.double_frees.append(violation)

    def _judge_seals(self, item: SealCheck, flagged: _Array, outcome: Outcome) -> None:
        pages, cells = _host(item.pages)[flagged], _host(item.cells)[flagged]
        first = _page(cells[0])
        violation = _counted(late_write.detect(first, int(item.digests[flagged[0]])), len(pages))
        # A page that has been freed since is no longer what was checked.
        current = pages[self._cells[pages, GENERATION] == cells[:, GENERATION]]
        readers = [h for h, held in self._pages.items() if np.isin(current, held).any()]
        for holder in readers:
            self._books.doom(holder, _placed(violation, np.isin(self._pages[holder], current)))
        if violation and (item.holder or not readers):
            outcome.overwritten.append(((first.owner, first.generation), item.holder, violation))

    def _judge_holder(self, holder: Holder) -> None:
        if holder.binding is None:
            return
        books, pages, taken = self._books, self._pages[holder], _host(holder.binding.generations)
        cells, bound = self._cells[pages], len(taken)
        lost = np.append(cells[:bound, GENERATION] != taken, cells[bound:, OWNER] != holder.serial)
        if lost.any():
            at = int(lost.argmax())
            expected = {"generation": int(taken[at])} if at < bound else {"owner": holder.serial}
            violation = foreign_page.detect(_page(cells[at]), **expected)
            books.doom(holder, _placed(violation, lost))
        if holder.violation:
            self._doom_those_it_writes_to(holder, cells, lost)

        listed = _host(books.row(holder, 0, len(pages)))
        strange = (listed != pages) | (np.bincount(listed)[listed] > 1)
        if strange.any():
            page = _page(self._cells[listed[strange.argmax()]])
            books.doom(holder, _placed(foreign_page.misplaced(page), strange))

    def _doom_those_it_writes_to(self, writer: Holder, cells: _Array, lost: _Array) -> None:
        size = self._books.table.page_size
        # A page that another request has rightly lent it is whole.
        disputed = lost | (cells[:, WRITTEN] < size)
        disputed[: writer.landed_tokens() // size] = False
        owners = set(cells[disputed, OWNER].tolist())
        for holder in self._pages:
            if holder.serial in owners and holder is not writer:
                self._books.doom(holder, foreign_page.shared_with_writer(writer.serial))
