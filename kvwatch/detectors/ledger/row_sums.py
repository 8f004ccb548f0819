"""Keeps, on the host, what the slots of each row of the engine's table must add up to.

A sum begins from a request's binding, and grows by the slots that each of its passes writes. One
entry that changes then shows, though no entry is kept.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from kvwatch.detectors.device.passes import UNREAD, Seen
from kvwatch.detectors.interface import Int64s

_UNKNOWN = -1
_any = np.count_nonzero


def differ(seen: Int64s, expected: Int64s) -> npt.NDArray[np.bool_]:
    found: npt.NDArray[np.bool_] = np.logical_and((seen - expected) << 32, seen - UNREAD)
    return found


@dataclass(slots=True)
class Expected:
    serials: Int64s
    sums: Int64s
    # For each token, the slot after that of the token before it.
    next_slots: Int64s


class RowSums:
    def __init__(self, rows: int, page_size: int) -> None:
        """Row -1 takes the requests that have ended."""
        self._page_size = page_size
        # Each row's sum is of the slots before its end.
        self._serials, self._sums, self._ends = np.full((3, rows + 1), _UNKNOWN)
        # The slots before each end, the last first: a pass may begin among rejected drafts.
        self._last = np.zeros((rows + 1, 1), dtype=np.int64)
        self._bound: dict[int, Int64s] = {}

    def bind(self, row: int, serial: int, pages: Int64s) -> None:
        self._serials[row], self._ends[row], self._bound[row] = serial, _UNKNOWN, pages

    def advance(
        self, rows: Int64s, starts: Int64s, counts: Int64s, firsts: Int64s, seen: Seen, depth: int
    ) -> Expected:
        """Each row writes so many slots from its start. The next pass may go `depth` back."""
        self._begin_bound(rows, starts)
        back, last, slots = self._ends[rows] - starts, self._last[rows], seen.slots
        is_known = (back >= 0) & (back < last.shape[1])
        sums = self._sums[rows] + np.add.reduceat(slots, firsts)
        before = last[:, 0]
        if last.shape[1] > 1:
            sums -= (last * (np.arange(last.shape[1]) < back[:, None])).sum(1)
            before = last[np.arange(len(rows)), back * is_known]
        next_slots = np.empty_like(slots)
        next_slots[1:] = slots[:-1] + 1
        # After a pass that was not seen, the row is taken as it is.
        next_slots[firsts] = np.where(is_known, before + 1, slots[firsts])
        sums = np.where(is_known, sums, seen.sums)

        if depth > self._last.shape[1]:
            self._last = np.pad(self._last, ((0, 0), (0, depth - self._last.shape[1])))
        latest = (firsts + counts - 1)[:, None] - np.arange(self._last.shape[1])
        self._last[rows] = slots.take(latest, mode="clip")
        self._sums[rows] = sums
        self._ends[rows] = np.where(sums == UNREAD, _UNKNOWN, starts + counts)
        return Expected(self._serials[rows], sums, next_slots)

    def follows_on(self, seen: Seen, *, may_be_unclaimed: bool) -> bool:
        """Advances rows of one token each, if every one is just as it must be."""
        rows, slots, starts, size = seen.rows, seen.slots, seen.lengths - 1, self._page_size
        self._begin_bound(rows, starts)
        is_next = starts.tobytes() == seen.positions.tobytes() == self._ends[rows].tobytes()
        if not is_next or self._last.shape[1] > 1:
            return False
        serials, last = self._serials[rows], self._last[:, 0]
        is_own = seen.owners.tobytes() == serials.tobytes()
        if not is_own and (not may_be_unclaimed or _any((seen.owners - serials) * seen.owners)):
            return False
        # Few rows begin a page, and only those may leave their run of slots.
        for place in (slots - last[rows] - 1).nonzero()[0].tolist() if size > 1 else ():
            if int(slots[place]) % size or int(starts[place]) % size:
                return False
        sums = self._sums[rows] + slots
        if sums.tobytes() != seen.sums.tobytes() and _any(differ(seen.sums, sums)):
            return False
        self._sums[rows], self._ends[rows], last[rows] = sums, seen.lengths, slots
        return True

    def _begin_bound(self, rows: Int64s, starts: Int64s) -> None:
        for place in (self._ends[rows] == _UNKNOWN).nonzero()[0].tolist() if self._bound else ():
            if (pages := self._bound.pop(int(rows[place]), None)) is not None:
                self._begin(int(rows[place]), int(starts[place]), pages)

    def _begin(self, row: int, start: int, pages: Int64s) -> None:
        size = self._page_size
        whole, rest = divmod(start, size)
        if start > len(pages) * size:
            return
        total = int(np.add.reduce(pages[:whole], dtype=np.int64)) * size * size + whole * sum(
            range(size)
        )
        self._last[row, 0] = _UNKNOWN
        if rest:
            total += int(pages[whole]) * size * rest + sum(range(rest))
            self._last[row, 0] = int(pages[whole]) * size + rest - 1
        self._sums[row], self._ends[row] = total, start
