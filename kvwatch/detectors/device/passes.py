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
            return cls(_NONE, *copied.reshape(8, rows))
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
    """Gives tensors on the host, which are good once the current stream has come this far."""

    def read(self, given: Given, allotted: torch.Tensor, rows: int, tokens: int) -> torch.Tensor:
        """What `Seen.of` takes apart. `allotted` is what the allocator gave, without padding."""

    def copy(self, numbers: torch.Tensor) -> torch.Tensor: ...


class CpuReader:
    def __init__(
        self,
        table: torch.Tensor,
        owners: torch.Tensor,
        page_size: int,
        entries: int = CPU_TABLE_ENTRIES,
    ) -> None:
        self._table, self._owners, self._page_size = table.numpy(), owners.numpy(), page_size
        self._entries = entries
        self._credit = self._turn = 0
        self._places = np.arange(min(entries, self._table.shape[1]))
        self._unread = np.full(len(self._table), UNREAD)

    def read(self, given: Given, allotted: torch.Tensor, rows: int, tokens: int) -> torch.Tensor:
        by_row = [given.rows.numpy()[:rows], given.lengths.numpy()[:rows]]
        columns = [c.numpy()[:tokens] for c in (given.token_ids, given.positions, given.slots)]
        columns.append(allotted.numpy()[:tokens])
        if missing := tokens - len(columns[3]):
            columns.append(np.zeros(missing, dtype=np.int64))
        pages = np.minimum(columns[2].view(np.uint64) // self._page_size, len(self._owners) - 1)
        columns.append(self._owners[pages])
        sums = self._sums(by_row[0], by_row[1], given.drafts)
        return torch.from_numpy(np.concatenate([*by_row, sums, *columns]))

    def copy(self, numbers: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(numbers.numpy().copy())

    def _sums(self, rows: Int64s, lengths: Int64s, drafts: int) -> Int64s:
        table, count = self._table, len(rows)
        self._credit = min(self._credit, 0) + self._entries
        if self._credit == self._entries:
            longest = max(0, *lengths.tolist()) + drafts
            if count * longest <= self._entries:
                block = table[np.minimum(rows.view(np.uint64), len(table) - 1), :longest]
                is_read = self._places[: block.shape[1]] < (lengths + drafts)[:, None]
                found: Int64s = np.einsum("ij,ij->i", block, is_read)
                return found
        sums = self._unread[:count].copy() if count <= len(table) else np.full(count, UNREAD)
        for _ in range(count if self._credit > 0 else 0):
            place = self._turn = (self._turn + 1) % count
            row = min(int(rows[place]) % 2**64, len(table) - 1)
            entries = table[row, : max(lengths[place] + drafts, 0)]
            sums[place], self._credit = entries.sum(dtype=np.int32), self._credit - len(entries)
            if self._credit <= 0:
                break
        return sums


def reader_for(
    table: torch.Tensor, owners: torch.Tensor, page_size: int, bridge: streams.Bridge
) -> Reader:
    """`owners` is the ledger's column, which is not contiguous."""
    if not streams.has_kernels(table.device):
        return CpuReader(table, owners, page_size)
    from kvwatch.detectors.device.pass_kernels import KernelReader

    return KernelReader(table, owners, page_size, bridge)
