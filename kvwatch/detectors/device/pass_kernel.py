"""The Triton form of `passes.CpuReader`, in one launch. It reads every row."""

import torch
import triton
import triton.language as tl

from kvwatch.detectors.device.passes import Reading

# So many programs share a row, which keeps a long one from holding the pass up.
_PARTS = 16
_BLOCK = 1024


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
    rows: tl.tensor,
    tokens: tl.tensor,
    allotted_tokens: tl.tensor,
    drafts: tl.tensor,
    table_rows: tl.constexpr,
    width: tl.constexpr,
    pages: tl.constexpr,
    owner_stride: tl.constexpr,
    page_size: tl.constexpr,
    parts: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program, lane = tl.program_id(0), tl.arange(0, block)
    if program < rows * parts:
        place, part = program // parts, program % parts
        row, length = tl.load(given_rows + place), tl.load(lengths + place)
        first = tl.minimum(tl.maximum(row, 0), table_rows - 1) * width
        end = tl.minimum(length + drafts, width)
        total, at = tl.zeros([block], dtype=tl.int64), (part * block).to(tl.int64)
        while at < end:
            total += tl.load(table + first + at + lane, mask=at + lane < end, other=0).to(tl.int64)
            at += parts * block
        by_row = copied + 5 * tokens + place
        tl.store(by_row, row, mask=part == 0)
        tl.store(by_row + rows, length, mask=part == 0)
        tl.store(by_row + (2 + part) * rows, tl.sum(total))
    else:
        token = (program - rows * parts) * block + lane
        is_in, out = token < tokens, copied + token
        slot = tl.load(slots + token, mask=is_in, other=0)
        page = tl.minimum(tl.maximum(slot, 0) // page_size, pages - 1)
        tl.store(out, tl.load(token_ids + token, mask=is_in), mask=is_in)
        tl.store(out + tokens, tl.load(positions + token, mask=is_in), mask=is_in)
        tl.store(out + 2 * tokens, slot, mask=is_in)
        given = tl.load(allotted + token, mask=is_in & (token < allotted_tokens), other=0)
        tl.store(out + 3 * tokens, given, mask=is_in)
        tl.store(out + 4 * tokens, tl.load(owners + page * owner_stride).to(tl.int64), mask=is_in)


def triton_read(reading: Reading) -> torch.Tensor:
    given, rows, tokens, owners = reading.given, reading.rows, reading.tokens, reading.owners
    copied = given.slots.new_empty(5 * tokens + (2 + _PARTS) * rows)
    columns = (given.rows, given.lengths, given.token_ids, given.positions, given.slots)
    with torch.cuda.device_of(copied):  # type: ignore[no-untyped-call]
        _read[(rows * _PARTS + triton.cdiv(tokens, _BLOCK),)](
            *(reading.table, owners, *columns, reading.allotted, copied),
            *(rows, tokens, len(reading.allotted), given.drafts, *reading.table.shape),
            *(len(owners), owners.stride(0), reading.page_size, _PARTS, _BLOCK),
        )
    return copied
