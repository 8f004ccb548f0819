"""The Triton kernels of digests and passes against their twins, under Triton's interpreter."""

import contextlib
import ctypes
import dataclasses
import mmap

import numpy as np
import pytest
import torch

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device import buffers, checksum, digest, passes, streams
from kvwatch.detectors.interface import Given
from tests.rig.kernels import interpreted

_MAP_NORESERVE = 0x4000
BOTH = (interpreted, contextlib.nullcontext)


def arena(page_sizes, pages=6, shift=0):
    """Buffers of random bytes in one allocation, as the interpreter copies whole tensors."""
    size = shift + pages * sum(page_sizes)
    memory = torch.randint(
        256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(1)
    )
    starts = [
        memory.data_ptr() + shift + pages * sum(page_sizes[:n]) for n in range(len(page_sizes))
    ]
    sizes = [pages * page for page in page_sizes]
    return memory, buffers.PagedBuffers(buffers.regions(starts, sizes, page_sizes), memory.device)


def total(digester, pages, *, full, is_part=False):
    span = checksum.Span(digester, np.array(pages), np.arange(len(pages)) + 2**40, is_part)
    prompt = PromptId(0xFEDC3039, 9)
    return checksum.ChecksumJob(streams.InlineStream(), [span], prompt, full=full).wait()


def all_digests(pool, pages):
    digester = digest.Digester(pool, tokens=7)
    ways = [{"full": full, "is_part": part} for full in (False, True) for part in (False, True)]
    by_page = (way(torch.tensor(pages)).tolist() for way in (digester.seals, digester.first_tokens))
    return [*by_page, *(total(digester, pages, **way) for way in ways)]


shapes = pytest.mark.parametrize(
    ("page_sizes", "shift"),
    [
        ([64, 64, 64], 0),
        ([73_728, 0, 8448], 0),  # MLA at page size 64, an empty buffer, and DSA's index
        ([656] * 5, 8),  # fp8 with its scales
        ([12, 12], 0),
        ([6], 0),
        ([5, 7], 1),
    ],
)


@shapes
def test_the_kernels_and_their_twins_agree_bit_for_bit(page_sizes, shift):
    _memory, pool = arena(page_sizes, shift=shift)

    with interpreted() as log:
        by_kernel = all_digests(pool, [5, 0, 3, 3])

    assert by_kernel == all_digests(pool, [5, 0, 3, 3])
    assert len(set(by_kernel[0])) == 3
    assert {form.name for form in log.forms} == {"_digests", "_add_sampled", "_add_whole"}


@shapes
def test_both_zero_the_named_pages_alone(page_sizes, shift):
    results = []
    for way in BOTH:
        memory, pool = arena(page_sizes, shift=shift)
        with way():
            digest.Digester(pool).warm_up_zeroing()
            digest.Digester(pool).zero(torch.tensor([4, 1]))
        results.append(memory)

    assert torch.equal(*results)
    for matrix in (matrix for group in pool.groups for matrix in pool.matrices(group)):
        assert (matrix == 0).all(dim=1).nonzero().flatten().tolist() == [1, 4]


@pytest.mark.parametrize(
    ("count", "tokens"), [(78, 64), (61, 64), (4, 16), (3, 16), (1, 4), (2, 1)]
)
def test_a_sampled_digest_sees_a_write_to_any_one_token(count, tokens):
    memory, pool = arena([tokens * 24] * count, pages=2)
    digester, page = digest.Digester(pool, tokens=tokens), torch.tensor([1])

    def digests():
        sums = (total(digester, [1], full=False, is_part=part) for part in (False, True))
        return int(digester.first_tokens(page)), int(digester.seals(page)), *sums

    seen = [digests()]
    for token in reversed(range(tokens)):
        memory.view(count, 2, tokens, 24)[:, 1, token] += 1
        seen.append(digests())

    firsts, *others = zip(*seen, strict=True)
    assert [len(set(found)) for found in others] == [1 + tokens] * 3
    assert (len(set(firsts[:-1])), len(set(firsts))) == (1, 2)


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("longest", [900, 17_000])
def test_the_kernel_that_copies_a_pass_agrees_with_a_cpus_way(drafts, longest):
    rng = torch.Generator().manual_seed(1)
    ids, positions, slots, allotted = torch.randint(-9, 500, (4, 1100), generator=rng)
    # Rows and lengths from outside the table too, and padding.
    rows, lengths = torch.tensor([[2, 0, 9, -1, 1], [longest, 1, longest * 2, -5, 7]])
    table = torch.randint(2**31, (3, 20_000), generator=rng).int()
    tables = (table, torch.randint(99, (100, 9), generator=rng).int()[:, 1], 4)
    columns = {"token_ids": ids, "positions": positions, "slots": slots}
    given = Given(rows=rows, lengths=lengths, drafts=drafts, **columns)

    def read(reader):
        seen = passes.Seen.of(reader.read(given, allotted[:1000], 4, 1030), 4, 1010, 1030)
        seen.sums %= 2**32
        return [c.tolist() for c in (*dataclasses.astuple(seen), reader.copy(table[1, :1100]))]

    with interpreted(row_parts=16):
        by_kernel = read(passes.reader_for(*tables, streams.Bridge()))

    assert by_kernel == read(passes.CpuReader(*tables, entries=50_000))
    assert by_kernel[3][0] == table[2, : longest + drafts].sum() % 2**32


def test_a_page_more_than_16_gib_into_a_buffer_is_found():
    """Its word's number needs 64 bits. The memory below it is only reserved, and never touched."""
    width, page = 1 << 16, (1 << 18) + 3
    size = (page + 1) * width
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE) as memory:
        memory[page * width : page * width + 8] = b"kvwatch!"
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        pool = buffers.PagedBuffers([buffers.Region(address, size, width)], torch.device("cpu"))

        with interpreted():
            by_kernel = all_digests(pool, [page])

        assert by_kernel == all_digests(pool, [page]) != all_digests(pool, [3])
