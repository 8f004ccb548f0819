"""The Triton kernels, under Triton's interpreter."""

import ctypes
import dataclasses
import importlib
import mmap
import os
import sys

import pytest
import torch

from kvwatch.detectors.device import buffers, digest, passes
from kvwatch.detectors.interface import Given
from kvwatch.lab.process import run

_MAP_NORESERVE = 0x4000


@pytest.fixture(scope="module")
def triton_digests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.delitem(sys.modules, "kvwatch.detectors.device.kernels", raising=False)
        yield importlib.import_module("kvwatch.detectors.device.kernels").triton_digests
        del sys.modules["kvwatch.detectors.device.kernels"]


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


@pytest.mark.parametrize(
    ("sample", "ends"), [(None, True), (0, True), (12345, True), (12345, False)]
)
@pytest.mark.parametrize(
    ("page_sizes", "shift"),
    [
        ([64, 64, 64], 0),
        ([73_728, 0, 8448], 0),  # MLA at page size 64, an empty buffer, and DSA's index
        ([656] * 5, 8),  # fp8 with its scales
        ([12, 12], 0),
        ([6], 0),
        ([5, 7], 1),
        ([8, 16], 0),
    ],
)
def test_the_kernels_and_torch_agree_bit_for_bit(triton_digests, page_sizes, shift, sample, ends):
    _memory, pool = arena(page_sizes, shift=shift)
    pages = torch.tensor([5, 0, 3, 3])

    by_kernel, by_torch = (
        [
            *(digester(pages, sample, ends=ends, keyed=keyed).tolist() for keyed in (True, False)),
            digester.first_tokens(pages).tolist(),
        ]
        for digests in (triton_digests, digest.torch_digests)
        for digester in [digest.Digester(pool, tokens=7, digests=digests)]
    )

    assert by_kernel == by_torch
    assert len(set(by_kernel[0])) == 3


@pytest.mark.parametrize(
    ("count", "tokens"), [(78, 64), (61, 64), (4, 16), (3, 16), (1, 4), (2, 1)]
)
@pytest.mark.parametrize("keyed", [True, False])
def test_a_sampled_digest_sees_a_write_to_any_one_token(count, tokens, keyed):
    memory, pool = arena([tokens * 24] * count, pages=2)
    digester, page = digest.Digester(pool, tokens=tokens), torch.tensor([1])
    seen = {int(digester(page, 5, ends=False, keyed=keyed))}
    firsts = {int(digester.first_tokens(page))}

    for token in reversed(range(tokens)):
        assert len(firsts) == 1
        memory.view(count, 2, tokens, 24)[:, 1, token] += 1
        seen.add(int(digester(page, 5, ends=False, keyed=keyed)))
        firsts.add(int(digester.first_tokens(page)))

    assert (len(seen), len(firsts)) == (1 + tokens, 2)


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_kernel_that_copies_a_pass_agrees_with_a_cpus_way(monkeypatch, drafts):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.delitem(sys.modules, "kvwatch.detectors.device.pass_kernel", raising=False)
    kernel = importlib.import_module("kvwatch.detectors.device.pass_kernel")
    del sys.modules[kernel.__name__]
    rng = torch.Generator().manual_seed(1)
    ids, positions, slots, allotted = torch.randint(-9, 500, (4, 1100), generator=rng)
    # Rows and lengths from outside the table too, and padding.
    rows, lengths = torch.tensor([[2, 0, 9, -1, 1], [17_000, 1, 10**6, -5, 7]])
    reading = passes.Reading(
        table=torch.randint(2**31, (3, 20_000), generator=rng).int(),
        owners=torch.randint(99, (100, 9), generator=rng).int()[:, 1],
        page_size=4,
        given=Given(
            rows=rows,
            lengths=lengths,
            token_ids=ids,
            positions=positions,
            slots=slots,
            drafts=drafts,
        ),
        allotted=allotted[:1000],
        rows=4,
        tokens=1030,
    )

    by_kernel, by_cpu = (
        [c.tolist() for c in dataclasses.astuple(passes.Seen.of(copied.numpy(), 4, 1010, 1030))]
        for copied in (kernel.triton_read(reading), passes.CpuReader(entries=10**6)(reading))
    )

    assert by_kernel == by_cpu
    assert by_cpu[3][0] == reading.table[2, : 17_000 + drafts].sum()


def test_torchs_way_for_other_devices_agrees_with_its_way_for_a_cpu(monkeypatch):
    _memory, pool = arena([73_728, 656])
    pages = torch.tensor([5, 0, 3])
    on_cpu = digest.Digester(pool)(pages, None)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)

    assert digest.Digester(pool)(pages, None).tolist() == on_cpu.tolist()


def test_a_page_more_than_16_gib_into_a_buffer_is_found(triton_digests):
    """Its word's number needs 64 bits. The memory below it is only reserved, and never touched."""
    width, page = 1 << 16, (1 << 18) + 3
    size = (page + 1) * width
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE) as memory:
        memory[page * width : page * width + 8] = b"kvwatch!"
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        pool = buffers.PagedBuffers([buffers.Region(address, size, width)], torch.device("cpu"))

        found = [
            digest.Digester(pool, digests=sums)(torch.tensor([3, page]), sample).tolist()
            for sums in (triton_digests, digest.torch_digests)
            for sample in (None, 1)
        ]

    assert found[0][0] == 0 != found[0][1]
    assert found == [found[0]] * 4


_COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from kvwatch.detectors.device import kernels, pass_kernel

sampled = dict(tokens=64, count=1, hop=1, ends=1, keyed=True, buffers=78, block=128, lanes=4)
shape = dict(table_rows=4097, width=1 << 20, pages=31_876, owner_stride=9, page_size=64)
tables = dict.fromkeys(["table", "owners"], "*i32")
counts = dict.fromkeys(["rows", "tokens", "allotted_tokens", "drafts"], "i32")
for kernel, types, constants in [
    (kernels._whole, {}, {"page_words": 9216, "alignment": 2, "block": 2048}),
    (kernels._sampled, {"token_word": "i32"}, sampled | {"page_words": 9216}),
    (pass_kernel._read, tables | counts, shape | {"parts": 16, "block": 1024}),
]:
    signature = dict.fromkeys(kernel.arg_names, "*i64") | types
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(0,): [["tt.divisibility", 16]]}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    assembly = triton.compile(source, GPUTarget("cuda", 90, 32)).asm
    print(len(assembly["cubin"]) > 0, "ld.global.v2.b64" in assembly["ptx"])
"""


def test_the_kernels_compile_for_a_gpu_and_the_full_one_loads_16_bytes_at_a_time(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}

    assert run(sys.executable, "-c", _COMPILE, env=env) == "True True\n" + "True False\n" * 2
