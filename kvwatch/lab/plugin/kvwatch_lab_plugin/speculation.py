"""Plain torch in place of the attention of speculative decoding."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import chain_kernels

_BACKEND = "layers.attention.torch_native_backend.TorchNativeAttnBackend"
_FACTORY = "speculative.draft_utils.DraftBackendFactory"


def install() -> None:
    chain_kernels.install()
    hooks: dict[str, tuple[Callable[..., Any], Any]] = {
        f"{_BACKEND}.forward_extend": (_extend, HookType.AROUND),
        f"{_FACTORY}.create_decode_backend": (_draft_steps, HookType.REPLACE),
        f"{_FACTORY}.create_draft_extend_backend": (_draft_backend, HookType.REPLACE),
        "speculative.eagle_worker_v2.EagleDraftWorker.init_lm_head": (_echo, HookType.AFTER),
        # As on SGLang's own CPU platform, which has no kernel to sample with.
        "speculative.eagle_utils._verify_uses_greedy": (lambda **_: True, HookType.REPLACE),
        # A GPU's default, and the harder case for the hooks.
        "arg_groups.speculative_hook._disable_overlap_schedule_for_cpu": (_keep, HookType.REPLACE),
    }
    for target, (hook, kind) in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)


def _keep(*_: Any) -> None:
    pass


def _attend(
    backend: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, *_: Any, **__: Any
) -> Any:
    """Each token reads its request's slots up to its own position."""
    backend.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(batch.out_cache_loc), k, v)
    pool, rows = backend.kv_layers.read(layer.layer_id), batch.req_pool_indices.long()
    positions = batch.positions.view(len(rows), -1)
    length = int(positions.max()) + 1
    is_read = torch.arange(length) <= positions[:, None, :, None]
    if type(batch.spec_info).__name__ == "NgramVerifyInput":
        is_read = _tree_mask(batch, positions.shape[1])
        length = is_read.shape[-1]
    slots = backend.req_to_token_pool.req_to_token[rows, :length].long() * is_read[:, 0].any(1)
    queries = q.view(*positions.shape, layer.tp_q_head_num, layer.qk_head_dim)
    q, k, v = (part.transpose(1, 2) for part in (queries, pool.key()[slots], pool.value()[slots]))
    attended = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask=is_read, scale=layer.scaling, enable_gqa=True
    )
    return attended.transpose(1, 2).reshape(positions.numel(), -1)


def _tree_mask(batch: Any, drafts: int) -> Any:
    """A tree's tokens lie in a row, and each reads only its ancestors among them."""
    lengths = (batch.seq_lens + drafts).tolist()
    masks = batch.spec_info.custom_mask.split([drafts * length for length in lengths])
    by_slot = [mask.view(drafts, -1).T for mask in masks]
    return torch.nn.utils.rnn.pad_sequence(by_slot, batch_first=True).transpose(1, 2)[:, None]


def _extend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mode = args[5].forward_mode
    has_drafts = mode.is_target_verify() or mode.is_draft_extend_v2()
    return (_attend if has_drafts else original)(*args, **kwargs)


class _DraftBackend(TorchNativeAttnBackend):  # type: ignore[misc]
    forward_decode = _attend


def _draft_backend(factory: Any) -> Any:
    return _DraftBackend(factory.draft_model_runner)


def _draft_steps(factory: Any) -> Any:
    steps = [_draft_backend(factory) for _ in range(factory.speculative_num_steps)]
    return SimpleNamespace(
        attn_backends=steps, needs_cpu_seq_lens=True, init_forward_metadata=_keep
    )


def _echo(_result: None, worker: Any) -> None:
    """Random weights would never guess right. These pass the target's last hidden state on."""
    draft = worker.draft_runner.model.model
    for name, half in (("fc", 1), ("input_proj", 0)):  # EAGLE's and MTP's
        mixer = getattr(draft, name, None)
        if mixer is not None and mixer.in_features == 2 * mixer.out_features:
            mixer.weight.data.copy_(torch.eye(mixer.in_features).chunk(2)[half])
