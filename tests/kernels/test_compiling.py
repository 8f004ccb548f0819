"""Every kernel compiles for Hopper and for Blackwell, in the forms that a large model loads."""

import importlib
import json
import os
import sys

import pytest
import torch

from kvwatch.detectors.device import streams
from kvwatch.lab.process import run


def loaded_forms():
    from benchmarks.pools import PAGE_SIZE, Buffers
    from kvwatch.detectors.device.block_readers import reader_for
    from tests.rig import block_passes, kernels, parts
    from tests.rig.scheduler import Scheduler

    with kernels.interpreted(row_parts=16) as log:
        pool = Buffers(2, torch.device("cpu"))
        pool.registered().warm_up_zeroing()
        engine = Scheduler(parts.Allocator(2, PAGE_SIZE, pool), computes=False)
        assert engine.findings == [] and streams.has_kernels(engine.rows.device)
        reader_for(block_passes.drawn(1, 1, 1), PAGE_SIZE, streams.Bridge())
        launched = {name for m in kernels.modules() for name in kernels.launched_in(m)}
    assert {form.name for form in log.forms} == launched
    return [(form.module, form.name, form.types) for form in log.forms]


def compile_all(forms, capability):
    """In a process without the interpreter. Prints those that load 16 bytes at a time."""
    import triton
    from triton.backends.compiler import GPUTarget

    for module, name, types in forms:
        kernel = getattr(importlib.import_module(module), name)
        given = dict(zip(kernel.arg_names, types, strict=True))
        constants = {name: value for name, value in given.items() if not isinstance(value, str)}
        aligned = {(n,): [["tt.divisibility", 16]] for n, a in enumerate(given) if a == "words"}
        signature = given | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        assembly = triton.compile(source, GPUTarget("cuda", capability, 32)).asm
        assert assembly["cubin"]
        if any(wide in assembly["ptx"] for wide in ("ld.global.v2.b64", "ld.global.v4.b64")):
            print(name)


@pytest.fixture(scope="module")
def forms():
    return json.dumps(loaded_forms())


@pytest.mark.parametrize("capability", [90, 100])
def test_all_compile_and_the_full_checksum_loads_16_bytes_at_a_time(forms, capability, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = f"from {__name__} import compile_all; compile_all({forms}, {capability})"

    assert "_add_whole" in run(sys.executable, "-c", program, env=env).split()
