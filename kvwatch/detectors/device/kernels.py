"""The Triton form of `digest.torch_sums`. The two agree bit for bit."""

import torch
import triton
import triton.language as tl

from kvwatch.detectors.device.layout import WORD_MULTIPLIER, Layout

_MULTIPLIER = tl.constexpr(WORD_MULTIPLIER)
_BLOCK_WORDS = 2048


@triton.jit
def _key(word: tl.tensor) -> tl.tensor:
    x = (word.to(tl.int64) + 1) * _MULTIPLIER
    return (x ^ ((x >> 32) & 0xFFFFFFFF)) | 1


# No specialisation may depend on a value that warm-up has not seen.
@triton.jit(do_not_specialize=["pages", "sums"])
def _whole(
    words: tl.tensor,
    first_words: tl.tensor,
    pages: tl.tensor,
    sums: tl.tensor,
    page_words: tl.constexpr,
    alignment: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item, buffer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first = tl.load(first_words + buffer) + tl.load(pages + item) * page_words
    first = tl.multiple_of(first, alignment)
    total = tl.zeros([block], dtype=tl.int64)
    for start in range(0, page_words, block):
        word = start + tl.arange(0, block)
        values = tl.load(words + first + word, mask=word < page_words, other=0)
        total += values.to(tl.int64) * _key(word)
    tl.store(sums + item * tl.num_programs(1) + buffer, tl.sum(total))


@triton.jit(do_not_specialize=["pages", "sums", "middle"])
def _sampled(
    words: tl.tensor,
    first_words: tl.tensor,
    pages: tl.tensor,
    sums: tl.tensor,
    middle: tl.tensor,
    lanes: tl.constexpr,
    page_words: tl.constexpr,
    buffers: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item, buffer, lane = tl.program_id(0).to(tl.int64), tl.arange(0, block), tl.arange(0, 4)
    present = buffer < buffers
    firsts = tl.load(first_words + buffer, mask=present, other=0)
    firsts += tl.load(pages + item) * page_words
    word = tl.where(lane == 0, middle, tl.where(lane == 1, 0, page_words - 1))
    wanted = present[:, None] & (lane < lanes)[None, :]
    values = tl.load(words + firsts[:, None] + word[None, :], mask=wanted, other=0)
    total = tl.sum(values.to(tl.int64) * _key(word)[None, :], axis=1)
    tl.store(sums + item * buffers + buffer, total, mask=present)


def triton_sums(
    layout: Layout, pages: torch.Tensor, middle: int | None, ends: bool
) -> torch.Tensor:
    buffers, width = len(layout.matrices), layout.page_words
    sums = torch.empty((len(pages), buffers), dtype=torch.int64, device=pages.device)
    shared = (layout.words, layout.first_words, pages.contiguous(), sums)
    # Triton launches on the current device, wherever its arguments are.
    with torch.cuda.device_of(sums):  # type: ignore[no-untyped-call]
        if middle is None:
            alignment = 16 // layout.words.element_size() if layout.aligned else 1
            block = min(_BLOCK_WORDS, triton.next_power_of_2(width))
            _whole[len(pages), buffers](*shared, width, alignment, block)
        else:
            _sampled[(len(pages),)](
                *shared, middle, 3 if ends else 1, width, buffers, triton.next_power_of_2(buffers)
            )
    return sums
