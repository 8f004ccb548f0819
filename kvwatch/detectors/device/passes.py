"""Copies what a forward pass is given, with the sum of each row of the engine's table."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from kvwatch.detectors.device import streams
from kvwatch.detectors.interface import Given, Int64s

# Entries of the table that a CPU reads for each pass, in whole rows. A GPU reads them all at once.
CPU_TABLE_ENTRIES = 16_384
UNREAD = -(2**62)
_NONE = np.zeros(0, dtype=np.int64)


@dataclass(slots=True)
class Seen:
    """A reading's result. The last five are by token, and the three before them by row."""

    # Those of the padding's slots whose page has an owner. They should all be in page 0.
    padded_over: Int64s
    rows: Int64s
    lengths: Int64s
    # Of the slots that the row reads, in their low 32 bits. Or `UNREAD`.
    sums: Int64s
    token_ids: Int64s
    positions: Int64s
    slots: Int64s
    allotted: Int64s
    # Of each slot's page.
    owners: Int64s

    @classmethod
    def of(cls, copied: Int64s, rows: int, tokens: int, padded: int) -> "Seen":
        if len(copied) == 8 * rows:
            r = copied.reshape(8, rows)  # an array unpacks slowly
            return cls(_NONE, r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7])
        by_row, by_token = copied[: -5 * padded].reshape(-1, rows), copied[-5 * padded :]
        columns = by_token.reshape(5, padded)
        over = columns[2, tokens:][columns[4, tokens:] > 0]
        return cls(over, by_row[0], by_row[1], by_row[2:].sum(0), *columns[:, :tokens])

    def among(self, places: list[int]) -> "Seen":
        """Of some rows, where each has one token."""
        by_row = (self.rows, self.lengths, self.sums)
        by_token = (self.token_ids, self.positions, self.slots, self.allotted, self.owners)
        return Seen(self.padded_over, *np.array([*by_row, *by_token]).take(places, axis=1))


class Reader(Protocol):
    """Gives arrays on the host, which are good once the current stream has come this far."""

    def read(self, given: Given, allotted: torch.Tensor, rows: int, tokens: int) -> Int64s:
        """What `Seen.of` takes apart. `allotted` is what the allocator gave, without padding."""

    def copy(self, numbers: torch.Tensor) -> Int64s: ...


class CpuReader:
    def __init__(
        self,
        table: torch.Tensor,
        owners: torch.Tensor,
        page_size: int,
        entries: int = CPU_TABLE_ENTRIES,
    ) -> None:
        self._table, self._owners = table.numpy(), owners.numpy()
        self._page_size, self._last = np.uint64(page_size), np.uint64(len(owners) - 1)
        self._entries = entries
        self._credit = self._turn = 0
        self._places = np.arange(min(entries, self._table.shape[1]))

    def read(self, given: Given, allotted: torch.Tensor, rows: int, tokens: int) -> Int64s:
        # The second lengths become the sums, and the second slots their owners.
        by_row = (given.rows, given.lengths, given.lengths)
        by_token = (given.token_ids, given.positions, given.slots, allotted, given.slots)
        copied: Int64s = torch.cat((*by_row, *by_token)).numpy()
        if len(copied) != 3 * rows + 5 * tokens or allotted.numel() != tokens:
            copied = np.zeros(3 * rows + 5 * tokens, dtype=np.int64)
            parts = (*copied[: 3 * rows].reshape(3, rows), *copied[3 * rows :].reshape(5, tokens))
            for part, column in zip(parts, (*by_row, *by_token), strict=True):
                part[: column.numel()] = column.numpy()[: len(part)]
        last = copied[-tokens:]
        last[:] = self._owners[np.minimum(last.view(np.uint64) // self._page_size, self._last)]
        sums = copied[2 * rows : 3 * rows]
        self._add_up(copied[:rows], sums, given.drafts)
        return copied

    def copy(self, numbers: torch.Tensor) -> Int64s:
        copied: Int64s = numbers.numpy().copy()
        return copied

    def _add_up(self, rows: Int64s, sums: Int64s, drafts: int) -> None:
        """`sums` comes with the lengths."""
        table, count = self._table, len(rows)
        self._credit = min(self._credit, 0) + self._entries
        ends = sums.tolist() if self._credit > 0 else ()
        if self._credit == self._entries and count * (max(ends) + drafts) <= self._entries:
            block = table[
                np.minimum(rows.view(np.uint64), len(table) - 1), : max(0, *ends) + drafts
            ]
            is_read = self._places[: block.shape[1]] < sums[:, None] + drafts
            sums[:] = np.einsum("ij,ij->i", block, is_read)
            return
        sums.fill(UNREAD)
        for _ in ends:
            place = self._turn = (self._turn + 1) % count
            row = min(int(rows[place]) % 2**64, len(table) - 1)
            entries = table[row, : max(ends[place] + drafts, 0)]
            sums[place], self._credit = entries.sum(dtype=np.int32), self._credit - len(entries)
            if self._credit <= 0:
                break


def reader_for(
    table: torch.Tensor, owners: torch.Tensor, page_size: int, bridge: streams.Bridge
) -> Reader:
    """`owners` is the ledger's column, which is not contiguous."""
    if not streams.has_kernels(table.device):
        return CpuReader(table, owners, page_size)
    from kvwatch.detectors.device.pass_kernels import KernelReader

    return KernelReader(table, owners, page_size, bridge)
