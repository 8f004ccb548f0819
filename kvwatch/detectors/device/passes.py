"""Copies what a forward pass is given, with the sum of each row of the engine's table."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from kvwatch.detectors.interface import Given, Int64s

# Entries of the table that a CPU reads for each pass, in whole rows. A GPU reads them all at once.
CPU_TABLE_ENTRIES = 16_384
UNREAD = -(2**62)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What to copy of one pass. All tensors are in 64 bits, but for the two tables."""

    table: torch.Tensor
    # The ledger's column, which is not contiguous.
    owners: torch.Tensor
    page_size: int
    given: Given
    # The slots that the allocator gave for these tokens, but for the padding.
    allotted: torch.Tensor
    rows: int
    # With the padding.
    tokens: int


@dataclass(slots=True)
class Seen:
    """A reading's result. The last five are by token, and the three before them by row."""

    # Those of the padding's slots whose page has an owner. They should all be in page 0.
    padded_over: Int64s
    rows: Int64s
    lengths: Int64s
    # Of the slots that the row reads, or `UNREAD`.
    sums: Int64s
    token_ids: Int64s
    positions: Int64s
    slots: Int64s
    allotted: Int64s
    # Of each slot's page.
    owners: Int64s

    @classmethod
    def of(cls, copied: Int64s, rows: int, tokens: int, padded: int) -> "Seen":
        by_token, rest = copied[: 5 * padded].reshape(5, padded), copied[5 * padded :]
        by_row, (_, _, slots, _, owners) = rest.reshape(-1, rows), by_token[:, tokens:]
        return cls(
            slots[owners > 0], by_row[0], by_row[1], by_row[2:].sum(0), *by_token[:, :tokens]
        )


# Gives what `Seen.of` takes apart, on the device. A row's sum may come in several parts.
Reader = Callable[[Reading], torch.Tensor]


class CpuReader:
    def __init__(self, entries: int = CPU_TABLE_ENTRIES) -> None:
        self._entries = entries
        self._credit = self._turn = 0

    def __call__(self, reading: Reading) -> torch.Tensor:
        given, count, tokens = reading.given, reading.rows, reading.tokens
        table, owners = reading.table.numpy(), reading.owners.numpy()
        columns = [c.numpy()[:tokens] for c in (given.token_ids, given.positions, given.slots)]
        columns.append(np.zeros(tokens, dtype=np.int64))
        columns[3][: len(reading.allotted)] = reading.allotted.numpy()[:tokens]
        columns.append(owners.take(columns[2] // reading.page_size, mode="clip"))
        rows, lengths = given.rows.numpy()[:count], given.lengths.numpy()[:count]
        sums = np.full(count, UNREAD)
        self._credit = min(self._credit, 0) + self._entries
        for _ in range(count):
            if self._credit <= 0:
                break
            place = self._turn = (self._turn + 1) % count
            row, end = min(max(rows[place], 0), len(table) - 1), lengths[place] + given.drafts
            entries = table[row, : max(end, 0)]
            sums[place], self._credit = entries.sum(), self._credit - len(entries)
        return torch.from_numpy(np.concatenate([*columns, rows, lengths, sums]))


def reader_for(device: torch.device) -> Reader:
    if device.type != "cuda":
        return CpuReader()
    from kvwatch.detectors.device.pass_kernel import triton_read

    return triton_read
