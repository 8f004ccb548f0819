"""The rules of `inputs`, for an engine whose table lists pages and whose passes run elsewhere.

Call `plan` as a pass is scheduled, and `judge` with each rank's copy before its result is used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kvwatch.core.findings import Kind
from kvwatch.detectors.device.block_passes import Seen, place_keys
from kvwatch.detectors.interface import Int64s, Read, Violation
from kvwatch.detectors.ledger import wrong_inputs
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_table import OWNER, Entries
from kvwatch.detectors.ledger.sequences import SequenceState

UNKNOWN_TOKEN = -1


@dataclass(slots=True)
class Plan:
    """By the time of its result, its requests may have given up their rows."""

    # None for a request that the ledger does not follow.
    states: Sequence[SequenceState | None]
    starts: Int64s
    counts: Int64s
    # Where its tokens end among those of the pass.
    ends: Int64s
    sums: Int64s
    # For each token.
    row_of: Int64s
    positions: Int64s
    slots: Int64s


class BlockInputs:
    def __init__(self, tracker: OwnershipTracker) -> None:
        self._tracker, self._size = tracker, tracker.spec.page_size
        self._table = tracker.spec.slots.numpy()
        self._keys = place_keys(self._table.shape[1])
        # Of the pages that each row's last pass was to read.
        self._sums = np.zeros(len(self._table), dtype=np.int64)

    def plan(
        self,
        states: Sequence[SequenceState | None],
        starts: Int64s,
        counts: Int64s,
        prompts: Sequence[int],
    ) -> Plan:
        """The requests at the places `prompts` take part of a prompt. The others decode a token."""
        size, table = self._size, self._table
        rows = np.array([state.row if state else 0 for state in states])
        (pages, offsets), row_of = np.divmod(starts, size), np.arange(len(rows))
        entries = table[rows, pages].astype(np.int64)
        sums = self._sums[rows] + entries * self._keys[pages] * (offsets == 0)
        for place in prompts:
            end = -(-int(starts[place] + counts[place]) // size)
            sums[place] = table[rows[place], :end].dot(self._keys[:end])
        self._sums[rows], ends = sums, counts.cumsum()
        if ends[-1] == len(rows):
            return Plan(
                states, starts, counts, ends, sums, row_of, starts, entries * size + offsets
            )
        row_of = row_of.repeat(counts)
        positions = (starts + counts - ends)[row_of] + np.arange(len(row_of))
        slots = table[rows[row_of], positions // size] * np.int64(size) + positions % size
        return Plan(states, starts, counts, ends, sums, row_of, positions, slots)

    def is_as_planned(self, plan: Plan, token_ids: Int64s, copied: Int64s) -> bool:
        """A shorter way to pass a copy that has the plan's order and size. If not, `judge` it."""
        by_row = (plan.sums, plan.starts + plan.counts, plan.ends)
        wanted = np.concatenate((*by_row, token_ids, plan.positions, plan.slots))
        padding = copied[len(wanted) :].tolist()
        return (
            copied.tobytes().startswith(wanted.tobytes()) and max(padding, default=0) < self._size
        )

    def judge(
        self,
        plan: Plan,
        token_ids: Int64s,
        seen: Seen,
        order: Int64s,
        entries: Callable[[int], Int64s],
    ) -> list[SequenceState]:
        """Returns those whose inputs were wrong.

        `order` has each planned request's place in the pass. `entries` fetches the pages that the
        pass has read for a place, and may wait.
        """
        firsts = np.concatenate([[0], seen.ends[:-1]])[order]
        tokens = (firsts - plan.starts)[plan.row_of] + plan.positions
        slots, given = (a.take(tokens, mode="clip") for a in (seen.slots, seen.token_ids))
        by_row = {
            wrong_inputs.LENGTH: (seen.lengths[order] != plan.starts + plan.counts)
            | (seen.ends[order] - firsts != plan.counts),
            wrong_inputs.TABLE: seen.sums[order] != plan.sums,
        }
        by_token = {
            wrong_inputs.SLOT: slots != plan.slots,
            wrong_inputs.TOKEN: (given != token_ids) & (token_ids != UNKNOWN_TOKEN),
            wrong_inputs.POSITION: seen.positions.take(tokens, mode="clip") != plan.positions,
        }
        wrong_inputs.blame_strays(self._tracker, seen.padding[seen.padding >= self._size])
        is_wrong = np.logical_or(*by_row.values())
        is_wrong[plan.row_of[np.logical_or.reduce([*by_token.values()])]] = True
        blamed = []
        for place in is_wrong.nonzero()[0].tolist():
            if state := plan.states[place]:
                own = plan.row_of == place
                faults = {name: int(mask[place]) for name, mask in by_row.items()}
                faults |= {name: int(mask[own].sum()) for name, mask in by_token.items()}
                strays = slots[own & by_token[wrong_inputs.SLOT]]
                wrong_inputs.blame_strays(self._tracker, strays[strays >= self._size], state)
                if state.spoilt_from is None:
                    read = entries(int(order[place])) if faults[wrong_inputs.TABLE] else strays[:0]
                    self._tracker.mark_violation(state, self._violation(state, faults, read))
                    wrong_inputs.spoil(self._tracker, state, int(plan.starts[place]))
                    blamed.append(state)
        return blamed

    def _violation(self, state: SequenceState, faults: dict[str, int], read: Int64s) -> Violation:
        detail = next(name for name, count in faults.items() if count)
        if detail in (wrong_inputs.TOKEN, wrong_inputs.POSITION):
            counts, stray = (
                {"tokens": faults[detail]},
                Read(stray_tokens=faults[wrong_inputs.TOKEN]),
            )
            return Violation(Kind.REQUEST_MISMATCH, detail, counts, read=stray)
        tracker = self._tracker
        tracker.flush_pending()
        pages = read[(read > 0) & (read <= tracker.spec.pages)]
        # A prefix that it has rightly borrowed is no leak.
        pages = pages[~np.isin(pages, tracker.held_pages(state).numpy())]
        cells = tracker.table.cells[pages]
        owners = Entries(cells[cells[:, OWNER] != state.serial]).last_owner.tolist()
        other = owners[0] if owners else 0
        foreign = Read(
            stray_tokens=owners.count(other) * self._size, stray_from=other, is_partial=True
        )
        counts = {"tokens": len(owners) * self._size}
        return Violation(Kind.FOREIGN_PAGE, detail, counts, other, read=foreign)
