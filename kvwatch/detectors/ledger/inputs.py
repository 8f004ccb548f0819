"""Checks that each row of a forward pass got its own request's row, tokens, positions and slots.

Call `plan` before the pass, `given` with what the model really gets, `drawn` with what its sampler
returns, and `judge` before its result is used. The tensors are copied out as the pass begins and
compared only then: with overlap, no sooner does the host know the token that the client was sent.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from kvwatch.detectors.device import passes
from kvwatch.detectors.device.passes import Seen
from kvwatch.detectors.device.streams import Pending
from kvwatch.detectors.interface import Due, Given, Int64s, Seq
from kvwatch.detectors.ledger import wrong_inputs
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_table import OWNER
from kvwatch.detectors.ledger.row_sums import RowSums, differ
from kvwatch.detectors.ledger.sequences import SequenceState

NOT_SEEN = "pass_not_seen"
_Copy = tuple[Int64s, Pending]


@dataclass(slots=True)
class _Pass:
    step: int
    rows: int
    # Of the rows that take a part of their prompt, which come first.
    prefixes: Sequence[int]
    counts: Sequence[int]
    # The pages of those requests that have been bound since the last pass.
    bound: list[tuple[SequenceState, _Copy]]
    allotted: torch.Tensor | None
    unchecked: str = NOT_SEEN
    # What is left of `Given` once its tensors have been copied.
    tokens: int = 0
    padded: int = 0
    drafts: int = 0
    is_tree: bool = False
    has_allotted: bool = False
    copy: _Copy | None = None
    drawn: _Copy | None = None


def _landed(copy: _Copy) -> Int64s:
    copy[1].result()
    return copy[0]


class Inputs:
    def __init__(self, tracker: OwnershipTracker) -> None:
        spec = tracker.spec
        self._tracker = tracker
        owners = tracker.table.columns[OWNER]
        self._reader = passes.reader_for(spec.slots, owners, spec.page_size, tracker.bridge)
        self._sums = RowSums(len(spec.slots), spec.page_size)
        self._passes = collections.deque[_Pass]()
        self._bound: set[SequenceState] = set()
        tracker.on_bind = self._bound.add

    def plan(self, step: int, rows: int, prefixes: Sequence[int], counts: Sequence[int]) -> None:
        tracker = self._tracker
        bound = []
        while self._bound:
            if (state := self._bound.pop()).binding and not state.awaited_pages:
                bound.append(
                    (state, (self._reader.copy(state.binding.pages), tracker.bridge.mark()))
                )
        plan = (list(prefixes), counts[: len(prefixes)], bound, tracker.step_slots)
        self._passes.append(_Pass(step, rows, *plan))

    def given(self, given: Given | str) -> None:
        """On the stream of the pass. A text says why it cannot be followed."""
        now = self._passes[-1]
        allotted, now.allotted = now.allotted, None
        if isinstance(given, str):
            now.unchecked = given
            return
        tokens = sum(now.counts) + (now.rows - len(now.counts)) * (given.drafts or 1)
        by_token = min(given.token_ids.numel(), given.positions.numel(), given.slots.numel())
        # A kernel must not read past their ends.
        if by_token < tokens or min(given.rows.numel(), given.lengths.numel()) < now.rows:
            return
        now.tokens, now.drafts, now.is_tree = tokens, given.drafts, given.is_tree
        now.padded, now.has_allotted = by_token, allotted is not None and allotted.numel() == tokens
        allotted = allotted.long() if allotted is not None and now.has_allotted else given.slots
        copied = self._reader.read(given, allotted, now.rows, by_token)
        now.copy = copied, self._tracker.bridge.mark()

    def drawn(self, token_ids: torch.Tensor) -> None:
        """On the stream of the pass."""
        if self._passes and not self._passes[-1].drawn:
            self._passes[-1].drawn = self._reader.copy(token_ids), self._tracker.bridge.mark()

    def launched(self) -> None:
        """The tables must not change before the pass has read them."""
        if self._passes and (copy := self._passes[-1].copy):
            self._tracker.bridge.follow(copy[1])

    def judge(self, step: int, seqs: Sequence[Seq], due: Due) -> Int64s | None:
        """Returns the slots that the pass wrote, if they are known."""
        now = None
        while self._passes and self._passes[0].step <= step:
            now = self._passes.popleft()
            # A kernel writes to their memory, so none is let go of before that is done.
            if last := now.drawn or now.copy:
                last[1].result()
            for state, pages in now.bound:
                self._sums.bind(state.row, state.serial, _landed(pages))
        if not (now and now.step == step and now.copy and now.rows == len(seqs)):
            for state in filter(None, map(self._tracker.states.get, seqs)):
                state.unchecked = now.unchecked if now else NOT_SEEN
            return None
        seen = Seen.of(now.copy[0], now.rows, now.tokens, now.padded)
        if now.tokens > now.rows or now.counts or not self._is_quiet(now, seen, due):
            self._compare(now, seen, seqs, due)
        if now.drawn and due.sampled is not None:
            drawn = now.drawn[0].tolist()[: now.rows]
            if len(drawn) == now.rows and drawn != due.sampled[: now.rows]:
                wrong_inputs.blame_sampling(self._tracker, seqs, drawn, due.sampled)
        return seen.slots

    def _is_quiet(self, now: _Pass, seen: Seen, due: Due) -> bool:
        """A shorter way to pass a step of one token for each row. If not, `_compare` says why."""
        if now.drafts or len(seen.padded_over):
            return False
        if now.has_allotted and seen.slots.tobytes() != seen.allotted.tobytes():
            return False
        wanted = [due.rows, due.lengths, due.last_tokens]
        if (rows := seen.rows.tolist()) != due.rows:
            live = [place for place, row in enumerate(due.rows) if row >= 0]
            seen, wanted = seen.among(live), [[column[at] for at in live] for column in wanted]
            rows = seen.rows.tolist()
        if wanted != [rows, seen.lengths.tolist(), seen.token_ids.tolist()]:
            return False
        return self._sums.follows_on(seen, may_be_unclaimed=now.has_allotted)

    def _compare(self, now: _Pass, seen: Seen, seqs: Sequence[Seq], due: Due) -> None:
        size, prompts = self._tracker.spec.page_size, len(now.counts)
        rows, starts, last_tokens = np.array([due.rows, due.lengths, due.last_tokens])
        starts -= 1
        counts = np.full(now.rows, now.drafts or 1)
        if prompts:
            starts[:prompts], counts[:prompts] = now.prefixes, now.counts
        firsts = counts.cumsum() - counts
        row_of = np.arange(now.rows).repeat(counts)
        positions = (starts - firsts)[row_of] + np.arange(now.tokens)

        # The target model verifies drafts, so any will do.
        token_ids = seen.token_ids.copy()
        token_ids[firsts[prompts:]] = last_tokens[prompts:]
        for place, (start, count) in enumerate(zip(now.prefixes, now.counts, strict=True)):
            # An engine may swap the prompt of a request that it has ended.
            if len(prompt := seqs[place].token_ids(start, start + count)) == count:
                token_ids[firsts[place] : firsts[place] + count] = prompt

        expected = self._sums.advance(rows, starts, counts, firsts, seen, now.drafts)
        slots, owners = seen.slots, seen.owners
        is_own = owners == expected.serials[row_of]
        if now.has_allotted:
            is_own = (is_own | (owners == 0)) & (slots == seen.allotted)
        is_placed = np.where(positions % size, slots == expected.next_slots, slots % size == 0)
        lowest = starts[row_of] if now.is_tree else positions

        by_token = {
            wrong_inputs.SLOT: ~(is_own & is_placed),
            wrong_inputs.TOKEN: seen.token_ids != token_ids,
            wrong_inputs.POSITION: (seen.positions < lowest) | (seen.positions > positions),
        }
        by_row: dict[str, npt.NDArray[np.bool_]] = {
            wrong_inputs.ROW: seen.rows != rows,
            wrong_inputs.LENGTH: seen.lengths + now.drafts != starts + counts,
            wrong_inputs.TABLE: differ(seen.sums, expected.sums),
        }
        is_wrong = np.logical_or.reduce([*by_row.values()])
        is_wrong[row_of[np.logical_or.reduce([*by_token.values()])]] = True
        for place in is_wrong.nonzero()[0].tolist():
            seq, own = seqs[place], slice(firsts[place], firsts[place] + counts[place])
            if (state := self._tracker.states.get(seq)) and seq.is_running:
                faults = {name: int(mask[place]) for name, mask in by_row.items()}
                faults |= {name: int(mask[own].sum()) for name, mask in by_token.items()}
                row = wrong_inputs.Row(
                    state=state,
                    faults=faults,
                    start=int(starts[place]),
                    end=int(starts[place] + counts[place]),
                    given_row=int(seen.rows[place]),
                    given_end=int(seen.lengths[place]) + now.drafts,
                    stray_slots=slots[own][by_token[wrong_inputs.SLOT][own]],
                )
                wrong_inputs.blame(self._tracker, row)
            elif now.has_allotted:  # it has ended, or the ledger does not follow it
                wrong_inputs.blame_strays(self._tracker, slots[own][(slots != seen.allotted)[own]])
        wrong_inputs.blame_strays(self._tracker, seen.padded_over[seen.padded_over >= size])
