"""Plain torch for DeepSeek's sparse attention. The index lies in SGLang's own pool, unquantised."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, KVWriteLoc
from sglang.srt.model_executor.forward_context import get_attn_backend

from .cpu import LabPlatform

# Of each token's bytes in the index.
_KEY_FLOATS = 32


def install() -> None:
    LabPlatform.get_dsa_kv_pool_cls = lambda _platform: DSATokenToKVPool
    vars(torch.cuda)["get_device_capability"] = lambda *_: (9, 0)  # SGLang asks, on any device
    Indexer.forward_native = _choose
    TorchNativeAttnBackend.forward_extend = TorchNativeAttnBackend.forward_decode = _attend


def _choose(
    indexer: Any, x: Any, q_lora: Any, positions: Any, forward_batch: Any, layer_id: int, **_: Any
) -> Any:
    """For each token, the slots of the earlier tokens that score highest, or -1."""
    backend, batch = get_attn_backend(), forward_batch
    pool, size = backend.token_to_kv_pool, backend.token_to_kv_pool.page_size
    pages = pool.get_index_k_with_scale_buffer(layer_id)
    keys = pages[:, : size * _KEY_FLOATS * 4].view(torch.float32).unflatten(1, (size, -1))
    new = batch.out_cache_loc.long()
    keys[new // size, new % size] = indexer.wk(x)[0][:, :_KEY_FLOATS].float()

    counts = 1 if batch.forward_mode.is_decode() else batch.extend_seq_lens.long()
    rows, length = batch.req_pool_indices.repeat_interleave(counts), int(positions.max()) + 1
    slots = backend.req_to_token_pool.req_to_token[rows, :length].long()
    slots.masked_fill_(torch.arange(length) > positions[:, None], -1)
    queries = indexer.wq_b(q_lora)[0][:, :_KEY_FLOATS].float()
    scores = (keys[slots // size, slots % size] @ queries[:, :, None])[..., 0]
    best = scores.masked_fill(slots < 0, -torch.inf).topk(min(indexer.index_topk, length))
    return slots.gather(1, best.indices)


def _attend(
    backend: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, *_: Any, **more: Any
) -> Any:
    backend.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(batch.out_cache_loc), k, v)
    slots = more["topk_indices"]
    latents = backend.kv_layers.read(layer.layer_id).key()[slots.clamp(min=0), 0].to(q.dtype)
    scores = q.view(len(slots), layer.tp_q_head_num, -1) @ latents.transpose(1, 2) * layer.scaling
    weights = scores.masked_fill(slots[:, None] < 0, -torch.inf).softmax(-1)
    return (weights @ latents[..., : layer.v_head_dim]).flatten(1)
