"""The Triton kernels, under Triton's interpreter."""

import ctypes
import importlib
import mmap
import os
import sys

import pytest
import torch

from kvwatch.detectors.device import buffers, digest
from kvwatch.lab.process import run

_MAP_NORESERVE = 0x4000


@pytest.fixture(scope="module")
def triton_sums():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.delitem(sys.modules, "kvwatch.detectors.device.kernels", raising=False)
        yield importlib.import_module("kvwatch.detectors.device.kernels").triton_sums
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
def test_the_kernels_and_torch_agree_bit_for_bit(triton_sums, page_sizes, shift, sample, ends):
    _memory, pool = arena(page_sizes, shift=shift)
    pages = torch.tensor([5, 0, 3, 3])

    by_kernel = digest.Digester(pool, sums=triton_sums)(pages, sample, ends=ends)

    assert by_kernel.tolist() == digest.Digester(pool)(pages, sample, ends=ends).tolist()
    assert len(set(by_kernel.tolist())) == 3


def test_torchs_way_for_other_devices_agrees_with_its_way_for_a_cpu(monkeypatch):
    _memory, pool = arena([73_728, 656])
    pages = torch.tensor([5, 0, 3])
    on_cpu = digest.Digester(pool)(pages, None)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)

    assert digest.Digester(pool)(pages, None).tolist() == on_cpu.tolist()


def test_a_page_more_than_16_gib_into_a_buffer_is_found(triton_sums):
    """Its word's number needs 64 bits. The memory below it is only reserved, and never touched."""
    width, page = 1 << 16, (1 << 18) + 3
    size = (page + 1) * width
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE) as memory:
        memory[page * width : page * width + 8] = b"kvwatch!"
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        pool = buffers.PagedBuffers([buffers.Region(address, size, width)], torch.device("cpu"))

        found = [
            digest.Digester(pool, sums=sums)(torch.tensor([3, page]), sample).tolist()
            for sums in (triton_sums, digest.torch_sums)
            for sample in (None, 1)
        ]

    assert found[0][0] == 0 != found[0][1]
    assert found == [found[0]] * 4


_COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from kvwatch.detectors.device import kernels

pointers = dict.fromkeys(["words", "first_words", "pages", "sums"], "*i64")
for kernel, scalars, constants in [
    (kernels._whole, {}, {"page_words": 9216, "alignment": 2, "block": 2048}),
    (kernels._sampled, {"middle": "i32"}, dict(lanes=3, page_words=9216, buffers=78, block=128)),
]:
    signature = pointers | scalars | dict.fromkeys(constants, "constexpr")
    aligned = {(0,): [["tt.divisibility", 16]]}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    assembly = triton.compile(source, GPUTarget("cuda", 90, 32)).asm
    print(len(assembly["cubin"]) > 0, "ld.global.v2.b64" in assembly["ptx"])
"""


def test_the_kernels_compile_for_a_gpu_and_the_full_one_loads_16_bytes_at_a_time(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}

    assert run(sys.executable, "-c", _COMPILE, env=env) == "True True\nTrue False\n"
