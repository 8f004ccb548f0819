"""The Triton form of `digest_twins`. The two agree bit for bit.

Every number that varies has a stated type and is not specialised on, so that warm-up loads the only
form of each kernel.
"""

import torch
import triton
import triton.language as tl

from kvwatch.detectors.device import layout
from kvwatch.detectors.device.layout import Layout, Taps, Terms

_MULTIPLIER = tl.constexpr(layout.WORD_MULTIPLIER)
_STEP, _MIX_A, _MIX_B = (tl.constexpr(layout.signed(n)) for n in layout.SPLITMIX)
_FIRST_WORD, _LAST_WORD = tl.constexpr(layout.FIRST_WORD), tl.constexpr(layout.LAST_WORD)
_NO_WORD = tl.constexpr(layout.NO_WORD)
# What one program reads at a time.
TILE_WORDS = 2048


@triton.jit
def _fold(x: tl.tensor) -> tl.tensor:
    return x ^ ((x >> 32) & 0xFFFFFFFF)


@triton.jit
def _word_key(word: tl.tensor) -> tl.tensor:
    return _fold((word.to(tl.int64) + 1) * _MULTIPLIER) | 1


@triton.jit
def _place_key(place: tl.tensor, seed: tl.tensor) -> tl.tensor:
    x = (place + 1) * _STEP + seed
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * _MIX_A
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * _MIX_B
    return (x ^ ((x >> 31) & 0x1FFFFFFFF)) | 1


@triton.jit
def sampled(
    words: tl.tensor,
    taps: tl.tensor,
    page: tl.tensor,
    is_wanted: tl.tensor,
    sample: tl.tensor,
    buffers: tl.constexpr,
    lanes: tl.constexpr,
    across: tl.constexpr,
) -> tl.tensor:
    """The digests of a block of pages. `across` is the power of two that holds `buffers`."""
    buffer = tl.arange(0, across)
    column, is_in = taps + buffer, buffer < buffers
    width = tl.load(column + buffers, mask=is_in, other=0)
    moved = sample % tl.load(column + 2 * buffers, mask=is_in, other=1)
    firsts = tl.load(column, mask=is_in, other=0)[None, :] + page[:, None] * width[None, :]
    sums = tl.zeros_like(firsts)
    for lane in range(lanes):
        tap = tl.load(column + (4 + lane) * buffers, mask=is_in, other=_NO_WORD)
        word = tl.where(tap == _LAST_WORD, width - 1, tl.where(tap == _FIRST_WORD, 0, tap + moved))
        is_read = is_wanted[:, None] & (tap != _NO_WORD)[None, :]
        values = tl.load(words + firsts + word[None, :], mask=is_read, other=0)
        sums += values.to(tl.int64) * _word_key(word)[None, :]
    keys = tl.load(column + 3 * buffers, mask=is_in, other=0)
    return tl.sum(_fold(sums) * keys[None, :], axis=1)


@triton.jit(do_not_specialize=["pages", "found", "count", "sample"])
def _digests(
    words: tl.tensor,
    taps: tl.tensor,
    pages: tl.tensor,
    found: tl.tensor,
    count: tl.int64,
    sample: tl.int64,
    buffers: tl.constexpr,
    lanes: tl.constexpr,
    across: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    page = tl.load(pages + item, mask=item < count, other=0)
    digest = sampled(words, taps, page, item < count, sample, buffers, lanes, across)
    tl.store(found + item, digest, mask=item < count)


@triton.jit(do_not_specialize=["job", "first", "count", "seed", "one", "sample"])
def _add_sampled(
    words: tl.tensor,
    taps: tl.tensor,
    job: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    seed: tl.int64,
    one: tl.int64,
    sample: tl.int64,
    buffers: tl.constexpr,
    lanes: tl.constexpr,
    across: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    page = tl.load(job + first + item, mask=item < count, other=0)
    key = _place_key(tl.load(job + first + count + item, mask=item < count, other=0), seed)
    digest = sampled(words, taps, page, item < count, sample, buffers, lanes, across)
    tl.atomic_add(job, tl.sum(tl.where(item < count, (digest + one) * key, 0)), sem="relaxed")


@triton.jit(do_not_specialize=["job", "first", "count", "seed", "one", "is_keyed"])
def _add_whole(
    words: tl.tensor,
    first_words: tl.tensor,
    buffer_keys: tl.tensor,
    job: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    seed: tl.int64,
    one: tl.int64,
    is_keyed: tl.int64,
    page_words: tl.constexpr,
    alignment: tl.constexpr,
    across: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item, buffer = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block), tl.program_id(1)
    page = tl.load(job + first + item, mask=item < count, other=0)
    starts = (tl.load(first_words + buffer) + page * page_words) // alignment * alignment
    sums = tl.zeros([block, across], dtype=tl.int64)
    for start in range(0, page_words, across):
        word = start + tl.arange(0, across)
        is_read = (item < count)[:, None] & (word < page_words)[None, :]
        values = tl.load(words + starts[:, None] + word[None, :], mask=is_read, other=0)
        sums += values.to(tl.int64) * _word_key(word)[None, :]
    digest = _fold(tl.sum(sums, axis=1)) * tl.where(is_keyed != 0, tl.load(buffer_keys + buffer), 1)
    digest += tl.where(buffer == 0, one, 0)
    key = _place_key(tl.load(job + first + count + item, mask=item < count, other=0), seed)
    tl.atomic_add(job, tl.sum(tl.where(item < count, digest * key, 0)), sem="relaxed")


@triton.jit(do_not_specialize=["pages", "count"])
def _zero(
    words: tl.tensor,
    first_words: tl.tensor,
    pages: tl.tensor,
    count: tl.int64,
    page_words: tl.constexpr,
    across: tl.constexpr,
) -> None:
    is_in = tl.program_id(0) < count
    page = tl.load(pages + tl.program_id(0), mask=is_in, other=0)
    first = tl.load(first_words + tl.program_id(1)) + page * page_words
    end = tl.where(is_in, page_words, 0)
    for start in range(0, page_words, across):
        word = start + tl.arange(0, across)
        tl.store(words + first + word, 0, mask=word < end)


def shape_of(taps: Taps) -> tuple[int, int, int, int]:
    """The constants of `sampled`, and the pages in a block."""
    rows, buffers = taps.table.shape
    across = triton.next_power_of_2(buffers)
    return buffers, rows - 4, across, max(1, TILE_WORDS // across)


def digests(taps: Taps, pages: torch.Tensor, sample: int) -> torch.Tensor:
    pages, shape = pages.contiguous(), shape_of(taps)
    found, grid = torch.empty_like(pages), (triton.cdiv(len(pages), shape[-1]),)
    # Triton launches on the current device, wherever its arguments are.
    with torch.cuda.device_of(pages):  # type: ignore[no-untyped-call]
        _digests[grid](taps.words, taps.on_device, pages, found, len(pages), sample, *shape)
    return found


def add_sampled(taps: Taps, terms: Terms, sample: int) -> None:
    shape, numbers = shape_of(taps), (terms.first, terms.count, layout.signed(terms.seed))
    with torch.cuda.device_of(terms.job):  # type: ignore[no-untyped-call]
        _add_sampled[(triton.cdiv(terms.count, shape[-1]),)](
            taps.words, taps.on_device, terms.job, *numbers, int(terms.is_keyed), sample, *shape
        )


def add_whole(layouts: list[Layout], terms: Terms) -> None:
    numbers, is_keyed = (terms.first, terms.count, layout.signed(terms.seed)), int(terms.is_keyed)
    for group in layouts:
        across = min(TILE_WORDS, triton.next_power_of_2(group.page_words))
        alignment = 16 // group.words.element_size() if group.aligned else 1
        block, one = TILE_WORDS // across, is_keyed * (group is layouts[0])
        with torch.cuda.device_of(terms.job):  # type: ignore[no-untyped-call]
            _add_whole[triton.cdiv(terms.count, block), len(group.matrices)](
                *(group.words, group.first_words, group.buffer_keys, terms.job, *numbers),
                *(one, is_keyed, group.page_words, alignment, across, block),
            )


def zero(layouts: list[Layout], pages: torch.Tensor) -> None:
    for group in layouts:
        across = min(TILE_WORDS, triton.next_power_of_2(group.page_words))
        with torch.cuda.device_of(pages):  # type: ignore[no-untyped-call]
            _zero[max(1, len(pages)), len(group.matrices)](
                *(group.words, group.first_words, pages.contiguous(), len(pages)),
                *(group.page_words, across),
            )
