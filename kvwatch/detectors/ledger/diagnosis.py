"""Works out who is harmed, once the device has flagged something. This does wait for the device.

A flag is only a suspicion. A request is failed for what its own pages show, so that a path of the
engine's that the ledger does not know costs a diagnosis, and not a finding.
"""

import dataclasses
from collections.abc import Iterable

import torch

from kvwatch.core.findings import Kind, PageMap
from kvwatch.detectors.interface import Read, Violation
from kvwatch.detectors.ledger import rules
from kvwatch.detectors.ledger.ownership import Evidence, OwnershipTracker
from kvwatch.detectors.ledger.page_table import GENERATION, READERS, Entries
from kvwatch.detectors.ledger.sequences import SequenceState


class Diagnosis:
    """What concerns a live request goes into its state. The rest is in the two lists."""

    def __init__(self, tracker: OwnershipTracker) -> None:
        self.double_frees: list[Violation] = []
        # An overwritten page's owner, the request that ended on it, and the violation.
        self.overwritten: list[tuple[int, SequenceState | None, Violation]] = []
        self._tracker, self._page_size = tracker, tracker.spec.page_size
        tracker.flush_pending()
        for state in list(tracker.states.values()):
            if state.row != tracker.pool.row(state.seq):
                tracker.forget(state)
        self._cells = tracker.table.cells.cpu()
        self._pages = {state: tracker.held_pages(state).cpu() for state in tracker.states.values()}

    def run(self, evidence: Iterable[Evidence]) -> None:
        for mask, event in evidence:
            if not event or not (mask is None or mask.any()):
                continue
            if isinstance(event, rules.SealCheck):
                self._judge_seals(event)
            elif not isinstance(event, rules.PageEvent):
                event()
            elif (violation := rules.judge(event, self._page_size)) is None:
                continue
            elif isinstance(event, rules.PrefixHit | rules.Holding):
                self._tracker.mark_violation(event.reader, violation)
            elif isinstance(event, rules.Release):
                counts = {"pages": len(set(event.ids[rules.mask(event)].tolist()))}
                self.double_frees.append(dataclasses.replace(violation, counts=counts, pages=None))
            elif isinstance(event, rules.Load):
                wrong = rules.mask(event)
                self._mark_readers(event.ids[wrong], event.page.generation[wrong], violation)
        for state in self._pages:
            self._judge(state)
        self.recount_readers()

    def recount_readers(self) -> torch.Tensor:
        table = self._tracker.table
        held = torch.cat([self._cells.new_zeros(0, dtype=torch.int64), *self._pages.values()])
        readers = held.bincount(minlength=table.pages + 1)
        table.columns[READERS].copy_(readers)
        return readers

    def _judge_seals(self, check: rules.SealCheck) -> None:
        pages, generations, owners, previous = check.rows[check.rows[:, 0] > 0].long().T
        if len(pages):
            found = rules.overwritten(len(pages), self._page_size, int(previous[0]))
            if not self._mark_readers(pages, generations, found) or check.ending:
                self.overwritten.append((int(owners[0]), check.ending, found))

    def _mark_readers(
        self, pages: torch.Tensor, generations: torch.Tensor, found: Violation
    ) -> bool:
        """Returns whether the faulty pages have any."""
        pages, generations = pages.cpu(), generations.cpu()
        # A page that has been freed since is no longer what was checked.
        current, has_readers = pages[self._cells[pages, GENERATION] == generations], False
        for state, held in self._pages.items():
            if places := torch.isin(held, current).nonzero().flatten().tolist():
                has_readers, where = True, PageMap.of(len(held), places)
                # A load that copied nothing leaves what was there. Other writers are unknown.
                read = Read(stray_tokens=len(places) * self._page_size)
                if found.kind is not Kind.LATE_WRITE:
                    read = Read(rules.positions_of(places, self._page_size), is_partial=True)
                counts = {"pages": len(places)}
                placed = dataclasses.replace(found, counts=counts, pages=where, read=read)
                self._tracker.mark_violation(state, placed)
        return has_readers

    def _judge(self, state: SequenceState) -> None:
        if state.binding is None:
            return
        tracker, pages = self._tracker, self._pages[state]
        holding = rules.Holding(Entries(self._cells[pages]), state, state.binding.generations.cpu())
        tracker.mark_violation(state, rules.judge(holding, self._page_size))
        if state.violation:
            self._find_those_it_writes_to(holding)
        listed = tracker.listed(state, state.awaited_pages, state.page_count).cpu()
        is_repeated = listed.bincount()[listed] > 1
        listing = rules.Listing(Entries(self._cells[listed]), listed, pages, is_repeated)
        tracker.mark_violation(state, rules.judge(listing, self._page_size))

    def _find_those_it_writes_to(self, holding: rules.Holding) -> None:
        size, writer = self._page_size, holding.reader
        # A page that another request has rightly lent it is whole.
        disputed = holding.is_lost | (holding.page.written < size)
        disputed[: writer.landed_tokens() // size] = False
        owners = set(holding.page.owner[disputed].tolist())
        for state in self._pages:
            if state.serial in owners and state is not writer:
                self._tracker.mark_violation(state, rules.shares_with(writer))
