"""Plain torch for the kernels that build and verify drafts. Triton's interpreter is too slow."""

import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from sglang.kernels.ops.speculative import spec_tree
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .cpu import LabPlatform

_OPS = "sglang.kernels.ops.speculative"


def install() -> None:
    spec_tree._is_xpu = True  # the only device on which SGLang takes the two that are replaced here
    LabPlatform.get_speculative_cache_locs_fn = lambda _platform: _verify_slots
    kernels: dict[str, Callable[..., Any]] = {
        f"{_OPS}.spec_tree.sgl_build_tree_kernel_triton": _build,
        f"{_OPS}.spec_tree.verify_tree_greedy_triton": _verify,
        f"{_OPS}.cache_locs.assign_draft_cache_locs_contiguous_func": _draft_slots,
        f"{_OPS}.eagle.fill_bonus_tokens_func": _fill_bonus_tokens,
        f"{_OPS}.gather_spec_extras.gather_spec_extras": _gather,
        "sglang.srt.mem_cache.allocation.assign_req_to_token_pool_func": _extend_rows,
    }
    if os.environ["KVWATCH_LAB_SPECULATES"] == "ngram":  # its trees need SGLang's own
        with mock.patch("sglang.srt.utils.is_xpu", lambda: True):
            importlib.import_module(f"{_OPS}.reconstruct_tree")
        del kernels[f"{_OPS}.spec_tree.verify_tree_greedy_triton"]
    for target, kernel in kernels.items():
        HookRegistry.register(target, kernel, HookType.REPLACE)


def _verify_slots(**call: Any) -> torch.Tensor:
    positions = call["start_offset"].long()[:, None] + torch.arange(call["draft_token_num"])
    rows: torch.Tensor = call["req_to_token"][call["req_pool_indices"].long()]
    return rows.gather(1, positions).flatten().long()


def _draft_slots(
    rows: Any, table: Any, lengths: Any, slots: Any, _topk: int, steps: int, **more: Any
) -> None:
    slots.copy_(table[rows.long()[:, None], lengths[:, None] + torch.arange(steps)].flatten())
    if more.get("positions") is not None:
        more["positions"].copy_(lengths)


def _build(_parents: Any, _chosen: Any, lengths: Any, _mask: Any, *outputs: Any) -> None:
    """The lab's attention needs no mask."""
    positions, indices, next_tokens, *_ = outputs
    places = torch.arange(indices.shape[1])
    positions.copy_((lengths[:, None] + places).flatten())
    indices.copy_(torch.arange(indices.numel()).view_as(indices))
    next_tokens[:, :-1] = places[1:]


def _verify(**call: Any) -> None:
    wanted, indices = call["target_predict"], call["retrieve_index"]
    accepted = (call["candidates"][:, 1:] == wanted[:, :-1]).cumprod(1).sum(1)
    is_kept = torch.arange(wanted.shape[1]) <= accepted[:, None]
    call["accept_token_num"].copy_(accepted)
    call["accept_index"].copy_(indices.where(is_kept, -1))
    call["predicts"][indices[is_kept]] = wanted[is_kept].to(call["predicts"].dtype)


def _fill_bonus_tokens(tokens: Any, counts: Any, bonus: Any, stride: int, size: int) -> None:
    bonus[:size] = tokens.flatten()[torch.arange(size) * stride + counts[:size] - 1]


def _gather(indices: Any, *buffers: Any) -> tuple[Any, ...]:
    return tuple(None if buffer is None else buffer[indices] for buffer in buffers)


def _extend_rows(rows: Any, table: Any, starts: Any, ends: Any, slots: Any, _size: int) -> None:
    new = torch.split(slots, (ends - starts).tolist())
    for row, start, own in zip(rows.tolist(), starts.tolist(), new, strict=True):
        table[row, start : start + len(own)] = own
