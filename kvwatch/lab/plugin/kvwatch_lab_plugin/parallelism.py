"""Gloo and plain torch for DP attention and for prefill's context parallelism."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers import dp_attention
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.cp.base import get_cp_strategy
from sglang.srt.layers.cp.utils import is_cp_active
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def install() -> None:
    GroupCoordinator.all_gather_into_tensor = _gather
    GroupCoordinator.reduce_scatter_tensor = _scatter
    GroupCoordinator.all_to_all_single = _exchange
    vars(torch.cuda)["current_stream"] = torch.cpu.current_stream
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _backend: 1
    extend = f"{TorchNativeAttnBackend.__module__}.TorchNativeAttnBackend.forward_extend"
    HookRegistry.register(extend, _extend, HookType.AROUND)


def _gather(group: Any, whole: Any, part: Any, *_: Any, **__: Any) -> None:
    dist.all_gather_into_tensor(whole, part, group=group.cpu_group)


def _scatter(group: Any, part: Any, whole: Any, *_: Any, **__: Any) -> None:
    total = whole.clone()
    dist.all_reduce(total, group=group.cpu_group)
    part.copy_(total.chunk(group.world_size)[group.rank_in_group])


def _exchange(group: Any, received: Any, sent: Any) -> None:
    dist.all_to_all_single(received, sent, group=group.cpu_group)


def _extend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This rank has some of the batch's queries. SGLang gathers and stores all keys and values."""
    backend, q, k, v, layer, batch, *_ = args
    if not is_cp_active(batch):
        return original(*args, **kwargs)
    strategy, pool = get_cp_strategy(), backend.kv_layers.read(layer.layer_id)
    strategy.materialize_full_kv(batch, layer, k, v)
    rows = backend.req_to_token_pool.req_to_token[batch.req_pool_indices].long()

    def attend(queries: Any, starts: Any, lengths: Any, _longest: int) -> Any:
        outputs, counts = [], starts.diff().tolist()
        for own, row, length in zip(queries.split(counts), rows, lengths.tolist(), strict=True):
            is_read = torch.arange(length) <= torch.arange(length - len(own), length)[:, None]
            parts = (own, pool.key()[row[:length]], pool.value()[row[:length]])
            q, k, v = (part.transpose(0, 1) for part in parts)
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, attn_mask=is_read, scale=layer.scaling, enable_gqa=True
                ).transpose(0, 1)
            )
        return torch.cat(outputs)

    by_token = q.view(-1, layer.tp_q_head_num, layer.qk_head_dim)
    return strategy.run_attention(by_token, batch, q.device, attend).flatten(1)
