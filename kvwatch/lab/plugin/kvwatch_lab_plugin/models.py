"""What the tiny models need: weights that matter, and plain torch in place of kernels."""

import os
import zlib
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_FEW_TOKENS = range(1000, 1002)
_BACKEND = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"


def install() -> None:
    loader = "sglang.srt.model_loader.weight_utils.initialize_dummy_weights"
    HookRegistry.register(loader, _scale_weights, HookType.AFTER)
    HookRegistry.register("sglang.srt.models.lfm2.causal_conv1d_fn", _convolve, HookType.REPLACE)
    HookRegistry.register("sglang.srt.models.lfm2.causal_conv1d_update", _step, HookType.REPLACE)
    for step in ("extend", "decode"):
        HookRegistry.register(
            f"{_BACKEND}._run_sdpa_forward_{step}", _through_the_window, HookType.BEFORE
        )


def _through_the_window(backend: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """SGLang's plain attention writes a window layer to its own slots, and reads the others."""
    if kwargs["sliding_window_size"] is None:
        return (backend, *args), kwargs
    rows = backend.token_to_kv_pool.translate_loc_from_full_to_swa(args[4].long())
    return (backend, *args[:4], rows, *args[5:]), kwargs


def _scale_weights(_result: None, model: torch.nn.Module, *_: Any, **__: Any) -> None:
    """SGLang's dummy weights are so small that every answer is the same."""
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data.fill_(not name.endswith("qkv_proj.bias"))
        else:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            weight.data.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
        # With only a few tokens to choose from, a random draft is often right.
        if name.startswith("lm_head") and "KVWATCH_LAB_SPECULATES" in os.environ:
            weight.data[: _FEW_TOKENS.start] = weight.data[_FEW_TOKENS.stop :] = 0


def _convolve(x: Any, weight: Any, bias: Any = None, **call: Any) -> Any:
    """`x` has a column for each token of the batch. The state is a request's last columns."""
    states, starts, outputs = call["conv_states"], call["query_start_loc"].tolist(), []
    for number, slot in enumerate(call["cache_indices"].tolist()):
        before = states[slot].to(x.dtype) * bool(call["has_initial_state"][number])
        columns = torch.cat([before, x[:, starts[number] : starts[number + 1]]], dim=1)
        states[slot] = columns[:, -before.shape[1] :]
        outputs.append(torch.conv1d(columns, weight[:, None], bias, groups=len(weight)))
    return torch.cat(outputs, dim=1)


def _step(x: Any, states: Any, weight: Any, bias: Any = None, **call: Any) -> Any:
    slots = call["conv_state_indices"].long()
    columns = torch.cat([states[slots].to(x.dtype), x[:, :, None]], dim=2)
    states[slots] = columns[:, :, 1:].to(states.dtype)
    return (columns * weight).sum(dim=2) + (0 if bias is None else bias)
