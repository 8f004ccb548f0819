"""Seals complete pages with their digest, and checks them again and again within a budget."""

import collections
from collections.abc import Callable, Iterable, Sequence

import torch

from kvwatch.detectors.interface import PageBytes, Seq
from kvwatch.detectors.ledger import rules
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_ops import NOBODY, Run
from kvwatch.detectors.ledger.page_table import SEAL, Entries
from kvwatch.detectors.ledger.sequences import SequenceState

# Checked again for each step. A GPU reads them all at once, where a CPU takes each page in turn.
_CPU_SWEEP_PAGES, _GPU_SWEEP_TOKENS = 4, 32_768
# The budgets of this many steps are spent at once, which saves as many launches.
SWEEP_EVERY_STEPS = 32
_ROW_PAGES_PER_SWEEP = 1024
_UNREAD = Entries(torch.empty(0, SEAL + 1, device="cpu"))


def seal_of(digests: torch.Tensor) -> torch.Tensor:
    """Never 0."""
    return (digests >> 33).int() | 1


def default_sweep_pages(device: torch.device, page_size: int) -> int:
    return -(-_GPU_SWEEP_TOKENS // page_size) if device.type == "cuda" else _CPU_SWEEP_PAGES


class Seals:
    """All its work is on the scheduler's stream, and so in order with every free."""

    def __init__(
        self,
        tracker: OwnershipTracker,
        content: PageBytes,
        pages_per_step: int,
        clock: Callable[[], float],
    ) -> None:
        self._tracker = tracker
        self._table = tracker.table
        self._page_size = tracker.spec.page_size
        self._content = content
        self._clock = clock
        self._sweep_pages = min(pages_per_step * SWEEP_EVERY_STEPS, tracker.table.pages)
        # Then a request's row is read here only once one of its passes has gone unseen.
        self.are_inputs_checked = False
        self._cursor = 1
        self._steps = 0
        # Whose page table is to be read next, and from which page on.
        self._rota: collections.deque[tuple[SequenceState, int]] = collections.deque()
        # Loads its kernel now.
        tracker.ops.seal(content, (), range(1, 1), NOBODY, lambda _rows: None)

    @property
    def delay_steps(self) -> int:
        """The most steps from a write to a sealed page until it is found."""
        return SWEEP_EVERY_STEPS * -(-self._table.pages // self._sweep_pages)

    def step(self, seqs: Iterable[Seq], *, has_newcomer: bool) -> None:
        """A newcomer's pages are checked at once: a late write is likeliest after a handoff."""
        self._steps += 1
        sweeping = self._steps % SWEEP_EVERY_STEPS == 0
        if not (sweeping or has_newcomer):
            return
        self._tracker.flush_pending()
        runs, swept = self._newly_complete(seqs), range(1, 1)
        if sweeping:
            swept = range(
                self._cursor, min(self._cursor + self._sweep_pages, self._table.pages + 1)
            )
            self._cursor = swept.stop if swept.stop <= self._table.pages else 1
            self._read_a_page_table()
        self._check(runs, swept, NOBODY, None)

    def verified(self, state: SequenceState) -> None:
        """Seal a prompt whose checksum has just passed. Its first step checks it again."""
        if state.binding:
            count = state.written // self._page_size - state.awaited_pages
            self._check((), state.binding.pages[:count], state.serial, None)

    def adopted(self, state: SequenceState, pages: int) -> None:
        """Check a cached prefix before its first token. Some of it may not be complete yet."""
        if pages and state.binding:
            self._check((), state.binding.pages[:pages], NOBODY, None)

    def ending(self, state: SequenceState, pages: torch.Tensor) -> torch.Tensor:
        """The last check of a request's pages, which also seals and returns the complete ones."""
        complete = pages[: self._complete_pages(state, self._clock())]
        self._check((), complete, state.serial, state)
        return complete

    def now(self, pages: torch.Tensor) -> torch.Tensor:
        """The seals that they would get, read on the current stream. 0 if the bytes are remote."""
        digests: list[torch.Tensor] = []
        if len(pages) and not self._content.is_remote:
            self._content.digest(pages, digests.append)
        return seal_of(digests[0]) if digests else torch.zeros_like(pages).int()

    def _complete_pages(self, state: SequenceState, now: float) -> int:
        if now < state.seal_after:
            return 0
        return min(state.landed_tokens() // self._page_size, state.page_count)

    def _newly_complete(self, seqs: Iterable[Seq]) -> list[Run]:
        tracker, now, runs = self._tracker, self._clock(), []
        for state in filter(None, map(tracker.states.get, seqs)):
            # Its last page is still being filled.
            if (first := state.sealed_pages) + 1 < state.page_count and (
                count := self._complete_pages(state, now) - first
            ) > 0:
                runs.append((tracker.place(state, first), state.serial, count))
                state.sealed_pages += count
        return runs

    def _check(
        self,
        runs: Sequence[Run],
        more: torch.Tensor | range,
        sealer: int,
        ending: SequenceState | None,
    ) -> None:
        def keep(rows: torch.Tensor) -> None:
            self._tracker.evidence.append((None, rules.SealCheck(rows, ending)))

        if runs or len(more):
            self._tracker.ops.seal(self._content, runs, more, sealer, keep)

    def _read_a_page_table(self) -> None:
        """A stray write to the engine's own table changes no page's owner, so it is looked for."""
        tracker = self._tracker
        if not self._rota:
            states = tracker.states.values()
            self._rota.extend((s, 0) for s in states if s.unchecked or not self.are_inputs_checked)
        while self._rota:
            state, first = self._rota.popleft()
            has_moved = state.row != tracker.pool.row(state.seq)
            if state.binding is None or state.awaited_pages or has_moved:
                continue
            bound = state.binding.pages
            among_bound = first < len(bound)
            end = min(first + _ROW_PAGES_PER_SWEEP, len(bound) if among_bound else state.page_count)
            if end < state.page_count:
                self._rota.appendleft((state, end))
            pages = tracker.listed(state, first, end)
            if among_bound:  # only diagnosis needs their entries
                tracker.suspect(rules.mask(rules.Listing(_UNREAD, pages, bound[first:end])))
            else:
                tracker.suspect(rules.Holding(self._table.read(pages), state, bound[:0]).is_lost)
            return
