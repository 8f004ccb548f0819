"""The Triton form of `block_readers.CpuReader`. It writes straight to the host's memory."""

import torch
import triton
import triton.language as tl

from kvwatch.detectors.device.block_passes import MOST_ENTRIES, BlockPass, Reading, place_keys
from kvwatch.detectors.device.streams import Bridge

BLOCK = 1024


@triton.jit(
    do_not_specialize=[
        *("table", "lengths", "starts", "token_ids", "positions", "slots", "entries", "copied"),
        *("rows", "tokens", "padded", "width", "kept"),
    ]
)
def _read_blocks(
    keys: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    entries: tl.tensor,
    copied: tl.tensor,
    rows: tl.int64,
    tokens: tl.int64,
    padded: tl.int64,
    width: tl.int64,
    kept: tl.int64,
    stride: tl.constexpr,
    page_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program, lane = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    if program < rows:
        length = tl.load(lengths + program).to(tl.int64)
        total, at = tl.zeros([block], dtype=tl.int64), program * 0
        while at < width:
            place = at + lane
            is_read = (place < width) & (place * page_size < length)
            pages = tl.load(table + program * stride + place, mask=is_read, other=0)
            total += pages.to(tl.int64) * tl.load(keys + place, mask=is_read, other=0)
            tl.store(entries + program * kept + place, pages, mask=place < kept)
            at += block
        tl.store(copied + program, tl.sum(total))
        tl.store(copied + rows + program, length)
        tl.store(copied + 2 * rows + program, tl.load(starts + program + 1).to(tl.int64))
    else:
        token = (program - rows) * block + lane
        is_in, has_slot, out = token < tokens, token < padded, copied + 3 * rows + token
        tl.store(out, tl.load(token_ids + token, mask=is_in).to(tl.int64), mask=is_in)
        tl.store(out + tokens, tl.load(positions + token, mask=is_in), mask=is_in)
        tl.store(out + 2 * tokens, tl.load(slots + token, mask=has_slot), mask=has_slot)


class KernelReader:
    """For the worker's thread, whose current device is the pool's."""

    def __init__(self, example: BlockPass, page_size: int, bridge: Bridge) -> None:
        self._page_size, self._bridge = page_size, bridge
        self._keys = torch.from_numpy(place_keys(example.table.shape[1])).to(example.table.device)
        # Loads the kernel now: a load in mid-service can run out of memory.
        written = self.read(example)
        bridge.mark().result()
        del written

    def read(self, given: BlockPass) -> Reading:
        table, rows, tokens, padded = given.table, given.rows, given.tokens, given.slots.numel()
        # It must not read past their ends.
        by_row = min(len(table), given.lengths.numel(), given.starts.numel() - 1)
        if by_row < rows or min(given.token_ids.numel(), given.positions.numel(), padded) < tokens:
            raise ValueError("the inputs are shorter than the pass")
        width = min(given.width, table.shape[1], self._keys.numel())
        kept = width if rows * width <= MOST_ENTRIES else 0
        entries = table.new_empty((rows, kept or 1))
        copied = self._bridge.shared(3 * rows + 2 * tokens + padded, torch.int64)
        _read_blocks[(rows + -(-padded // BLOCK),)](
            *(self._keys, table, given.lengths, given.starts),
            *(given.token_ids, given.positions, given.slots, entries, copied),
            *(rows, tokens, padded, width, kept, table.stride(0), self._page_size, BLOCK),
        )
        return copied.numpy(), entries if kept else None
