"""Who owns, and who has written, the state that some models keep beside their pages.

Each slot has one label, which a free wipes. The labels of what a batch reads are compared on its
first step, and on the next step after each free, so that other steps launch nothing.
"""

import abc
import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from kvwatch.core.findings import Kind
from kvwatch.detectors.interface import Recurrent, Seq, Sink, StateSlots, Violation, Window
from kvwatch.detectors.ledger import rules
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_table import OWNER
from kvwatch.detectors.ledger.sequences import SequenceState

# Other labels are positive.
_ALLOCATED, _FREE, _INITIALISED = 0, -1, -2


class StatePool(abc.ABC):
    def __init__(self, tracker: OwnershipTracker, slots: StateSlots, sink: Sink) -> None:
        # Rises with whatever may have cost a request its slot. Each is checked when it next runs.
        self._changes = 0
        self._checked_at: dict[SequenceState, int] = {}
        self._tracker, self._slots, self._sink = tracker, slots, sink
        self._labels = tracker.table.cells.new_zeros(slots.count + 1)
        self._labels.index_fill_(0, slots.free_slots().long(), _FREE)

    @abc.abstractmethod
    def took(self, state: SequenceState, cached: int, *, is_computed: bool) -> None:
        """The request has new pages after `cached` tokens, for a step or for a transfer to fill."""

    @abc.abstractmethod
    def _check(self, states: Sequence[SequenceState]) -> None: ...

    @abc.abstractmethod
    def _in_use(self) -> set[int]:
        """By the engine's own table."""

    def step(self, seqs: Iterable[Seq]) -> None:
        states, changes = filter(None, map(self._tracker.states.get, seqs)), self._changes
        if due := [state for state in states if self._checked_at.get(state) != changes]:
            self._checked_at |= dict.fromkeys(due, changes)
            self._check(due)

    def release(self, state: SequenceState) -> None:
        self._checked_at.pop(state, None)

    def freed(self, slot_ids: torch.Tensor) -> None:
        slots = self._bounded(slot_ids)
        self._changes += 1
        was_free = (self._labels[slots] == _FREE) & (slots > 0)
        self._tracker.suspect(was_free, self._look_for_a_double_free)
        self._labels.index_fill_(0, slots, _FREE)

    def cleared(self) -> None:
        self._labels.fill_(_FREE)
        self._checked_at.clear()

    def _bounded(self, slots: torch.Tensor) -> torch.Tensor:
        return slots.long().clamp(0, self._slots.count + 1).remainder_(self._slots.count + 1)

    def _look_for_a_double_free(self) -> None:
        listed = self._slots.free_slots().tolist()
        if surplus := len(listed) - len(self._soundly_free(listed)):
            if not self._tracker.violators and self._sink.is_due("state freed twice", 1.0):
                detail = "state slots were freed twice"
                self._sink.report(
                    Kind.DOUBLE_FREE, detail, request_id=None, counts={"pages": surplus}
                )
            self.repair()

    def repair(self) -> None:
        """Keep each slot in the free list once, and none that is in use."""
        self._changes += 1
        if self._sink.blocks:
            listed = self._slots.free_slots()
            self._slots.set_free_slots(listed.new_tensor(self._soundly_free(listed.tolist())))

    def _soundly_free(self, listed: list[int]) -> list[int]:
        in_use = self._in_use()
        return [slot for slot in dict.fromkeys(listed) if slot and slot not in in_use]

    def _mark(self, state: SequenceState, what: str, label: int, other: int, writes: bool) -> None:
        """`other` is the serial of the request that has the slot now."""
        tracker = self._tracker
        if label > 0:
            found = Violation(Kind.FOREIGN_PAGE, f"{what} belongs to another request", other=other)
        elif label == _FREE:
            found = Violation(Kind.FOREIGN_PAGE, f"{what} was freed")
        else:
            found = Violation(Kind.UNWRITTEN_PAGES, f"{what} was never written for it")
        tracker.mark_violation(state, found)
        for holder in tracker.states.values() if writes else ():
            if holder.serial == other and holder is not state:
                tracker.mark_violation(holder, rules.shares_with(state))


class WindowLedger(StatePool):
    """A page's label is the main pool's page that it goes with, whose owner the ledger checks."""

    def __init__(self, tracker: OwnershipTracker, window: Window, sink: Sink) -> None:
        super().__init__(tracker, window, sink)
        self._window, self._page_size = window, tracker.spec.page_size
        # For each request: how many of its pages have their labels, and where its step begins.
        self._labelled: dict[SequenceState, int] = {}
        self._cached: dict[SequenceState, int] = {}

    def took(self, state: SequenceState, cached: int, *, is_computed: bool) -> None:
        self._labelled.setdefault(state, -(-cached // self._page_size))
        self._cached[state] = cached
        self._checked_at.pop(state, None)

    def step(self, seqs: Iterable[Seq]) -> None:
        """A page gets its label before it can leave the window, as the engine then unmaps it."""
        super().step(seqs)
        most_waiting = 1 + self._window.tokens // 2 // self._page_size
        if any(state.page_count - first > most_waiting for state, first in self._labelled.items()):
            self.flush_pending()

    def release(self, state: SequenceState) -> None:
        super().release(state)
        self.flush_pending()
        self._labelled.pop(state, None)
        self._cached.pop(state, None)

    def freed(self, slot_ids: torch.Tensor) -> None:
        self.flush_pending()
        super().freed(slot_ids)

    def cleared(self) -> None:
        super().cleared()
        self._labelled, self._cached = {}, {}

    def bound(self, main_slots: torch.Tensor, *, is_loaded: bool) -> None:
        """These now map to pages that were loaded for them, or that have moved from equal ones."""
        main = self._tracker.table.pages_of(main_slots[:: self._page_size])
        pages = self._pages_of(main)
        labels = self._labels[pages]
        self._labels[pages] = main.int() if is_loaded else main.int().where(labels > 0, labels)

    def flush_pending(self) -> None:
        tracker, runs = self._tracker, []
        for state, first in self._labelled.items():
            if state.page_count > first and tracker.states.get(state.seq) is state:
                runs.append((tracker.place(state, first), 0, state.page_count - first))
                self._labelled[state] = state.page_count
        if runs:
            main = tracker.pages_of_runs(runs)
            self._labels[self._pages_of(main)] = main.int()

    def _check(self, states: Sequence[SequenceState]) -> None:
        self.flush_pending()
        read = [(state, self._first_read(state)) for state in states]
        counts = [max(0, state.page_count - first) for state, first in read]
        runs = [(self._tracker.place(*at), 0, n) for at, n in zip(read, counts, strict=True)]
        main = self._tracker.pages_of_runs(runs)
        pages = self._pages_of(main)
        labels = self._labels[pages].masked_fill_(pages == 0, _FREE)
        look_closer = functools.partial(self._look_closer, states, counts, main, labels)
        self._tracker.suspect(labels != main, look_closer)

    def _first_read(self, state: SequenceState) -> int:
        # One token short of the window, as models differ on whether it counts the newest.
        begins = state.seq.committed_tokens if state.decoding else self._cached.get(state, 0)
        first = max(begins - self._window.tokens + 1, self._window.evicted_tokens(state.seq))
        return max(first // self._page_size, state.awaited_pages)

    def _pages_of(self, main: torch.Tensor) -> torch.Tensor:
        return self._bounded(self._window.mapping[main * self._page_size] // self._page_size)

    def _look_closer(
        self,
        states: Sequence[SequenceState],
        counts: list[int],
        main: torch.Tensor,
        labels: torch.Tensor,
    ) -> None:
        owners, is_lost = self._tracker.table.columns[OWNER], labels != main
        parts = zip(states, torch.split(labels, counts), torch.split(is_lost, counts), strict=True)
        for state, found, lost in parts:
            if lost.any():
                label = int(found[lost][-1])
                other = int(owners[label]) if label > 0 else 0
                self._mark(state, "a page of its sliding window", label, other, bool(lost[-1]))
        if self._sink.blocks:
            self._replace(set(main[is_lost].tolist()))

    def _replace(self, lost: set[int]) -> None:
        """The engine will free a page for each of these, and it dies of one too many."""
        mapped, listed = self._mapped(), self._slots.free_slots()
        free, size = list(dict.fromkeys(listed.tolist())), self._page_size
        was_free, holders = set(free), np.bincount(mapped)
        for main in lost:
            if free and (not (page := mapped[main]) or page in was_free or holders[page] > 1):
                holders[page] -= 1
                slots = torch.arange(size) + free.pop() * size
                self._window.mapping[main * size : (main + 1) * size] = slots
        self._slots.set_free_slots(listed.new_tensor(free))

    def _mapped(self) -> list[int]:
        main = torch.arange(self._tracker.spec.pages + 1, device=self._labels.device)
        return self._pages_of(main).tolist()

    def _in_use(self) -> set[int]:
        return set(self._mapped())


class RecurrentLedger(StatePool):
    """A slot's label is the serial of the request whose state it holds."""

    def __init__(self, tracker: OwnershipTracker, recurrent: Recurrent, sink: Sink) -> None:
        super().__init__(tracker, recurrent, sink)
        self._by_row = recurrent.by_row
        self._known: set[SequenceState] = set()
        # Those whose first pass is being enqueued. That pass clears or copies their state.
        self._beginning: list[SequenceState] = []

    def allocated(self, slots: torch.Tensor) -> None:
        self._changes += 1
        self._labels.index_fill_(0, self._bounded(slots), _ALLOCATED)

    def took(self, state: SequenceState, cached: int, *, is_computed: bool) -> None:
        if state in self._known:
            return
        self._known.add(state)
        if is_computed:
            self._beginning.append(state)
        else:
            self._claim([state], _ALLOCATED)

    def release(self, state: SequenceState) -> None:
        super().release(state)
        self._known.discard(state)

    def cleared(self) -> None:
        super().cleared()
        self._known, self._beginning = set(), []

    def begun(
        self, cleared: torch.Tensor | None, copied: tuple[torch.Tensor, torch.Tensor] | None
    ) -> None:
        """Once a pass is enqueued: the slots that it cleared, and those it copied from and to."""
        if cleared is not None:
            self._labels.index_fill_(0, self._bounded(cleared), _INITIALISED)
        if copied:
            sources, targets = map(self._bounded, copied)
            # A checkpoint is neither free nor the state of a request that still runs.
            wrong = np.array([_FREE, *(state.serial for state in self._known)])
            found = self._labels[sources]
            is_wrong = (found[:, None] == self._tracker.bridge.upload(wrong)).any(dim=1)
            self._labels[targets] = found.where(is_wrong, _INITIALISED)
        states, self._beginning = self._beginning, []
        if states:
            self._claim(states, _INITIALISED)

    def _check(self, states: Sequence[SequenceState]) -> None:
        if begun := [state for state in states if state not in self._beginning]:
            slots, serials = self._slots_of(begun)
            self._compare(begun, self._labels[slots], serials)

    def _claim(self, states: list[SequenceState], expected: int) -> None:
        slots, serials = self._slots_of(states)
        labels = self._labels[slots]
        self._compare(states, labels, torch.full_like(labels, expected))
        self._labels[slots] = serials
        # The slot's last owner may still be running, and two may have begun in one slot.
        self._changes += 1
        self._compare(states, self._labels[slots], serials)

    def _slots_of(self, states: Sequence[SequenceState]) -> tuple[torch.Tensor, torch.Tensor]:
        listed = np.array([[state.row for state in states], [state.serial for state in states]])
        rows, serials = self._tracker.bridge.upload(listed)
        return self._bounded(self._by_row[rows]), serials.int()

    def _compare(
        self, states: Sequence[SequenceState], labels: torch.Tensor, expected: torch.Tensor
    ) -> None:
        def look_closer() -> None:
            for state, label, wanted in zip(
                states, labels.tolist(), expected.tolist(), strict=True
            ):
                if label != wanted:
                    # A slot that was claimed, and has been given out again, was freed in between.
                    found = _FREE if wanted > 0 >= label else label
                    self._mark(state, "its recurrent state", found, max(label, 0), writes=True)

        self._tracker.suspect(labels != expected, look_closer)

    def _in_use(self) -> set[int]:
        states = list(self._tracker.states.values())
        return set(self._slots_of(states)[0].tolist()) if states else set()
