"""The checksum, the ledger and its seals on each of SGLang's pool classes."""

from types import SimpleNamespace

import pytest
import sglang
import torch
from sglang.srt.configs import mamba_utils
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device.streams import InlineStream
from kvwatch.engine_hooks.sglang import memory
from kvwatch.engine_hooks.sglang.transports import handoff_buffers
from kvwatch.support import coverage, releases
from tests.rig.parts import Request
from tests.rig.scheduler import Scheduler

PAGES, PAGE, SIZE = 12, 64, 64 * 12
COMMON = {"size": SIZE, "page_size": PAGE, "device": "cpu", "enable_memory_saver": False}
HEADS = {"head_num": 2, "head_dim": 16}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "layer_num": 3}
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def mha(dtype):
    return memory_pool.MHATokenToKVPool(
        dtype=dtype, layer_num=3, enable_alt_stream=False, **HEADS, **COMMON
    )


def dsa(dtype, width):
    return memory_pool.DSATokenToKVPool(
        dtype=dtype, index_head_dim=128, kv_cache_dim=width, **LATENT, **COMMON
    )


def sliding_window():
    layers = {"swa_attention_layer_ids": [0, 1], "full_attention_layer_ids": [2]}
    return SWAKVPool(size_swa=SIZE, dtype=BF16, **layers, **HEADS, **COMMON)


def v4():
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

    page, tokens = 256, 256 * PAGES
    sizes = {"swa_size": tokens, "c4_size": tokens // 4, "c128_size": tokens // 128}
    sizes |= {"c4_state_pool_size": 256, "c128_state_pool_size": 2048, "max_num_reqs": 14}
    dims = {"qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "indexer_head_dim": 128}
    dtypes = {"dtype": FP8, "c4_state_dtype": torch.float32, "c128_state_dtype": torch.float32}
    rest = {"page_size": page, "swa_page_size": page, "device": "cpu", "enable_memory_saver": False}
    return DeepSeekV4TokenToKVPool(
        layer_num=3, compression_ratios=[0, 4, 128], **sizes, **dims, **dtypes, **rest
    )


def recurrent():
    shape = mamba_utils.Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=32,
        n_groups=1,
        num_heads=2,
        head_dim=16,
        state_size=8,
        conv_kernel=4,
    )
    parameters = mamba_utils.Mamba2CacheParams(shape=shape, layers=[0, 1])
    state = memory_pool.MambaPool(
        size=12, spec_state_size=0, cache_params=parameters, mamba_layer_ids=[0, 1], device="cpu"
    )
    return memory_pool.HybridLinearKVPool(
        dtype=BF16, full_attention_layer_ids=[2], mamba_pool=state, **HEADS, **COMMON
    )


# Name -> how to make it, and the kind of state that it sends beside its pages.
POOLS = {
    "MHA": (lambda: mha(BF16), None),
    "MHA fp8": (lambda: mha(FP8), None),
    "MLA": (lambda: memory_pool.MLATokenToKVPool(dtype=BF16, **LATENT, **COMMON), None),
    "MLA fp8": (lambda: memory_pool.MLATokenToKVPool(dtype=FP8, **LATENT, **COMMON), None),
    "DSA": (lambda: dsa(BF16, 576), "dsa"),
    "DSA fp8": (lambda: dsa(FP8, 656), "dsa"),
    "sliding window": (sliding_window, "swa"),
    "recurrent": (recurrent, "mamba"),
}
if sglang.__version__ == releases.NEWEST:
    POOLS["DeepSeek-V4"] = (v4, "swa")
each_pool = pytest.mark.parametrize("name", POOLS)


class Node:
    def __init__(self, name, seed):
        make, state = POOLS[name]
        self.real = make()
        kv = self.real.get_contiguous_buf_infos()
        side = self.real.get_state_buf_infos() if state else ([], [], [])
        kv_args = SimpleNamespace(
            page_size=self.real.page_size, state_types=[SimpleNamespace(value=state)] * bool(state)
        )
        kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens = kv
        kv_args.state_data_ptrs, kv_args.state_data_lens, kv_args.state_item_lens = (
            [c] for c in side
        )
        self.pool = handoff_buffers(kv_args, torch.device("cpu"), InlineStream())
        self.matrices = [
            matrix.view(torch.uint8)
            for span in self.spans([0])
            for group in span.digester.buffers.groups
            for matrix in span.digester.buffers.matrices(group)
        ]
        assert len(self.matrices) == len(kv[0]) + len(side[0])
        generator = torch.Generator().manual_seed(seed)
        for matrix in self.matrices:
            matrix.random_(256, generator=generator)

    def spans(self, pages):
        return [self.pool.kv_span(pages), *self.pool.state_spans([pages])]

    def checksum(self, pages, full):
        return self.pool.checksum(self.spans(pages), PromptId(7, 130), full=full).wait()


@each_pool
@pytest.mark.parametrize("full", [False, True])
def test_a_handoff_matches_only_when_every_page_of_every_buffer_has_come(name, full):
    prefill, decode = Node(name, 1), Node(name, 2)
    source, target = [3, 12, 1], [9, 2, 12]
    for ours, theirs in zip(prefill.matrices, decode.matrices, strict=True):
        theirs[target] = ours[source]
    sent = prefill.checksum(source, full)
    assert decode.checksum(target, full) == sent

    for matrix in decode.matrices:
        for page in target:
            arrived = matrix[page].clone()
            matrix[page] = matrix[5]
            assert decode.checksum(target, full) != sent
            matrix[page] = arrived


def ledger_on(name):
    node = Node(name, 1)
    page = node.real.page_size
    given = (PAGES * page, page, BF16, "cpu", node.real, False)
    if POOLS[name][1] == "swa":
        allocator = SWATokenToKVPoolAllocator(PAGES * page, *given)
    else:
        allocator = PagedTokenToKVPoolAllocator(*given)
    engine = Scheduler(allocator, rows=(4, 8 * page), sharing=False, computes=False)
    pool = memory.pool_class(engine)
    assert coverage.Launch(
        role="decode", release=sglang.__version__, options={}, pool=pool
    ).has_known_pool
    prompt = [1] * (2 * page + 22)
    victim, bystander = (Request(rid, prompt, [2] * 60) for rid in ("victim", "bystander"))
    for req in (victim, bystander):
        engine.admit(req, chunk=2 * page)
    engine.step()
    return node, engine, engine.rows[victim.kv.req_pool_idx, page : 2 * page].long()


def findings_by_the_end(engine):
    while engine.running:
        engine.step()
    engine.drain()
    return [(finding.kind, finding.request_id, finding.blocked) for finding in engine.findings]


@each_pool
def test_healthy_requests_raise_nothing(name):
    _, engine, _ = ledger_on(name)

    assert findings_by_the_end(engine) == []
    assert engine.kv.seals


@each_pool
def test_a_write_through_the_pools_own_tensor_breaks_the_seal(name):
    node, engine, slots = ledger_on(name)

    if name == "DeepSeek-V4":
        node.real.kv_pools[128].kv_buffer[0][slots[0] // 256] = 1
    else:
        node.real.get_key_buffer(2).view(torch.uint8)[slots] = 1

    assert findings_by_the_end(engine) == [("late_write", "victim", True)]


@pytest.mark.parametrize("name", ["DSA", "DSA fp8"])
def test_a_write_to_the_sparse_index_breaks_the_seal(name):
    node, engine, slots = ledger_on(name)

    node.real.get_index_k_with_scale_buffer(1)[slots[0] // PAGE] = 1

    assert findings_by_the_end(engine) == [("late_write", "victim", True)]


@each_pool
def test_a_freed_page_fails_its_reader(name):
    _, engine, slots = ledger_on(name)

    memory.page_allocator(engine.allocator).free(slots)

    assert findings_by_the_end(engine) == [("foreign_page", "victim", True)]
    assert len(engine.kv.tracker.pool.free_pages()) == PAGES
