"""The Triton form of `digest.torch_digests`. The two agree bit for bit."""

import torch
import triton
import triton.language as tl

from kvwatch.detectors.device.layout import WORD_MULTIPLIER, Layout, Sample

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


@triton.jit(do_not_specialize=["pages", "digests", "token_word"])
def _sampled(
    words: tl.tensor,
    first_words: tl.tensor,
    buffer_keys: tl.tensor,
    pages: tl.tensor,
    digests: tl.tensor,
    token_word: tl.tensor,
    tokens: tl.constexpr,
    count: tl.constexpr,
    hop: tl.constexpr,
    ends: tl.constexpr,
    keyed: tl.constexpr,
    page_words: tl.constexpr,
    buffers: tl.constexpr,
    block: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    item, buffer = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    lane, present = tl.arange(0, lanes)[None, :], buffer < buffers
    firsts = tl.load(first_words + buffer, mask=present, other=0)
    firsts += tl.load(pages + item) * page_words
    word = (buffer[:, None] * hop + lane) % tokens * (page_words // tokens) + token_word
    word = tl.where(lane < count, word, tl.where(lane == count, 0, page_words - 1))
    wanted = present[:, None] & (lane < count + 2 * ends)
    values = tl.load(words + firsts[:, None] + word, mask=wanted, other=0)
    sums = tl.sum(values.to(tl.int64) * _key(word), axis=1)
    folded = sums ^ ((sums >> 32) & 0xFFFFFFFF)
    if keyed:
        folded *= tl.load(buffer_keys + buffer, mask=present, other=0)
    tl.store(digests + item, tl.sum(folded))


def triton_digests(
    layout: Layout, pages: torch.Tensor, sample: Sample | None, keyed: bool
) -> torch.Tensor:
    buffers, width, pages = len(layout.matrices), layout.page_words, pages.contiguous()
    # Triton launches on the current device, wherever its arguments are.
    with torch.cuda.device_of(pages):  # type: ignore[no-untyped-call]
        if sample is None:
            sums = pages.new_empty((len(pages), buffers))
            alignment = 16 // layout.words.element_size() if layout.aligned else 1
            block = min(_BLOCK_WORDS, triton.next_power_of_2(width))
            given = (layout.words, layout.first_words, pages, sums)
            _whole[len(pages), buffers](*given, width, alignment, block)
            return layout.combine(sums, keyed=keyed)
        digests = torch.empty_like(pages)
        _sampled[(len(pages),)](
            *(layout.words, layout.first_words, layout.buffer_keys, pages, digests, sample.word),
            *(sample.tokens, sample.count, sample.hop, int(sample.ends), keyed, width, buffers),
            triton.next_power_of_2(buffers),
            triton.next_power_of_2(sample.count + 2 * sample.ends),
        )
        return digests
