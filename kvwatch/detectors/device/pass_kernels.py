"""The Triton form of `passes.CpuReader`. It reads every row.

The kernels write straight to the host's memory. A copy on the forward stream could queue behind a
cache tier's, and under confidential computing it would block the scheduler.
"""

import torch
import triton
import triton.language as tl

from kvwatch.detectors.device.streams import Bridge
from kvwatch.detectors.interface import Given, Int64s

# So many programs share a row, which keeps a long one from holding the pass up.
PARTS = 16
BLOCK = 1024


@triton.jit(
    do_not_specialize=[
        *("given_rows", "lengths", "token_ids", "positions", "slots", "allotted", "copied"),
        *("rows", "tokens", "allotted_tokens", "drafts"),
    ]
)
def _read(
    table: tl.tensor,
    owners: tl.tensor,
    given_rows: tl.tensor,
    lengths: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    allotted: tl.tensor,
    copied: tl.tensor,
    rows: tl.int64,
    tokens: tl.int64,
    allotted_tokens: tl.int64,
    drafts: tl.int64,
    table_rows: tl.constexpr,
    width: tl.constexpr,
    pages: tl.constexpr,
    owner_stride: tl.constexpr,
    page_size: tl.constexpr,
    parts: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program, lane = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    if program < rows * parts:
        place, part = program // parts, program % parts
        row, length = tl.load(given_rows + place), tl.load(lengths + place)
        first = tl.where((row >= 0) & (row < table_rows), row, table_rows - 1) * width
        end = tl.minimum(length + drafts, width)
        total, at = tl.zeros([block], dtype=tl.int64), part * block
        while at < end:
            total += tl.load(table + first + at + lane, mask=at + lane < end, other=0).to(tl.int64)
            at += parts * block
        tl.store(copied + place, row, mask=part == 0)
        tl.store(copied + rows + place, length, mask=part == 0)
        tl.store(copied + (2 + part) * rows + place, tl.sum(total))
    else:
        token = (program - rows * parts) * block + lane
        is_in, out = token < tokens, copied + (2 + parts) * rows + token
        slot = tl.load(slots + token, mask=is_in, other=0)
        page = tl.where(slot >= 0, tl.minimum(slot // page_size, pages - 1), pages - 1)
        given = tl.load(allotted + token, mask=is_in & (token < allotted_tokens), other=0)
        tl.store(out, tl.load(token_ids + token, mask=is_in), mask=is_in)
        tl.store(out + tokens, tl.load(positions + token, mask=is_in), mask=is_in)
        tl.store(out + 2 * tokens, slot, mask=is_in)
        tl.store(out + 3 * tokens, given, mask=is_in)
        tl.store(out + 4 * tokens, tl.load(owners + page * owner_stride).to(tl.int64), mask=is_in)


@triton.jit(do_not_specialize=["numbers", "copied", "count"])
def _copy(numbers: tl.tensor, copied: tl.tensor, count: tl.int64, block: tl.constexpr) -> None:
    item = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(copied + item, tl.load(numbers + item, mask=item < count), mask=item < count)


class KernelReader:
    """For the scheduler's thread, whose current device is the pool's."""

    def __init__(
        self, table: torch.Tensor, owners: torch.Tensor, page_size: int, bridge: Bridge
    ) -> None:
        self._tables, self._bridge = (table, owners), bridge
        self._shape = (*table.shape, len(owners), owners.stride(0), page_size, PARTS)
        # Loads the kernels now: a load in mid-service can run out of memory.
        zero = table.new_zeros(1, dtype=torch.int64)
        given = Given(rows=zero, lengths=zero, token_ids=zero, positions=zero, slots=zero)
        written = (self.read(given, zero, 1, 1), self.copy(zero), self.copy(zero.int()))
        bridge.mark().result()
        del written

    def read(self, given: Given, allotted: torch.Tensor, rows: int, tokens: int) -> Int64s:
        copied = self._bridge.shared((2 + PARTS) * rows + 5 * tokens, torch.int64)
        columns = (given.rows, given.lengths, given.token_ids, given.positions, given.slots)
        _read[(rows * PARTS + triton.cdiv(tokens, BLOCK),)](
            *(*self._tables, *columns, allotted, copied),
            *(rows, tokens, allotted.numel(), given.drafts, *self._shape, BLOCK),
        )
        return copied.numpy()

    def copy(self, numbers: torch.Tensor) -> Int64s:
        copied = self._bridge.shared(count := numbers.numel(), numbers.dtype)
        _copy[(max(1, triton.cdiv(count, BLOCK)),)](numbers.contiguous(), copied, count, BLOCK)
        return copied.numpy()
