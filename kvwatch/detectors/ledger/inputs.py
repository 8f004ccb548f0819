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
from kvwatch.detectors.device.passes import UNREAD, Reading, Seen
from kvwatch.detectors.device.streams import Pending
from kvwatch.detectors.interface import Due, Given, Int64s, Seq
from kvwatch.detectors.ledger import wrong_inputs
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_table import OWNER
from kvwatch.detectors.ledger.row_sums import RowSums
from kvwatch.detectors.ledger.sequences import SequenceState

NOT_SEEN = "pass_not_seen"
_Copy = tuple[torch.Tensor, Pending]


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
    return copy[0].numpy()


class Inputs:
    def __init__(self, tracker: OwnershipTracker) -> None:
        spec = tracker.spec
        self._tracker = tracker
        self._read = passes.reader_for(spec.slots.device)
        self._sums = RowSums(len(spec.slots), spec.page_size)
        self._passes = collections.deque[_Pass]()
        self._bound: set[SequenceState] = set()
        tracker.on_bind = self._bound.add
        # Loads the kernel now: a load in mid-service can run out of memory.
        zero = spec.slots.new_zeros(1, dtype=torch.int64)
        given = Given(rows=zero, lengths=zero, token_ids=zero, positions=zero, slots=zero)
        self._read(self._reading(given, zero, 1, 1))

    def plan(self, step: int, rows: int, prefixes: Sequence[int], counts: Sequence[int]) -> None:
        tracker = self._tracker
        bound = [
            (state, tracker.bridge.download(state.binding.pages))
            for state in self._bound
            if state.binding and not state.awaited_pages
        ]
        self._bound.clear()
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
        by_token = min(map(len, (given.token_ids, given.positions, given.slots)))
        # A kernel must not read past their ends.
        if by_token < tokens or min(len(given.rows), len(given.lengths)) < now.rows:
            return
        now.tokens, now.drafts, now.is_tree = tokens, given.drafts, given.is_tree
        now.padded, now.has_allotted = by_token, allotted is not None and len(allotted) == tokens
        allotted = allotted.long() if allotted is not None and now.has_allotted else given.slots
        copied = self._read(self._reading(given, allotted, now.rows, by_token))
        now.copy = self._tracker.bridge.download(copied)

    def drawn(self, token_ids: torch.Tensor) -> None:
        """On the stream of the pass."""
        if self._passes:
            copy = token_ids.clone() if token_ids.is_cpu else token_ids
            self._passes[-1].drawn = self._tracker.bridge.download(copy)

    def launched(self) -> None:
        """The tables must not change before the pass has read them."""
        if self._passes and (copy := self._passes[-1].copy):
            self._tracker.bridge.follow(copy[1])

    def judge(self, step: int, seqs: Sequence[Seq], due: Due) -> Int64s | None:
        """Returns the slots that the pass wrote, if they are known."""
        now = None
        while self._passes and self._passes[0].step <= step:
            now = self._passes.popleft()
            for state, pages in now.bound:
                self._sums.bind(state.row, state.serial, _landed(pages))
        if not (now and now.step == step and now.copy and now.rows == len(seqs)):
            for state in filter(None, map(self._tracker.states.get, seqs)):
                state.unchecked = now.unchecked if now else NOT_SEEN
            return None
        seen = Seen.of(_landed(now.copy), now.rows, now.tokens, now.padded)
        self._compare(now, seen, seqs, due)
        if now.drawn and due.sampled is not None:
            drawn = _landed(now.drawn)[: now.rows].tolist()
            if len(drawn) == now.rows and drawn != due.sampled[: now.rows]:
                wrong_inputs.blame_sampling(self._tracker, seqs, drawn, due.sampled)
        return seen.slots

    def _reading(self, given: Given, allotted: torch.Tensor, rows: int, tokens: int) -> Reading:
        spec, owners = self._tracker.spec, self._tracker.table.columns[OWNER]
        return Reading(
            table=spec.slots,
            owners=owners,
            page_size=spec.page_size,
            given=given,
            allotted=allotted,
            rows=rows,
            tokens=tokens,
        )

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
            wrong_inputs.TABLE: (seen.sums != expected.sums) & (seen.sums != UNREAD),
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
