"""Plain torch and Python in place of HiCache's copy kernels and its compiled hash."""

import hashlib
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.cpp_utils import native_hash
from sglang.srt.mem_cache.pool_host import common, mha, mla
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_POOLS = "sglang.srt.mem_cache.pool_host"


def install() -> None:
    common._cuda_host_register = _nothing
    HookRegistry.register(f"{_POOLS}.base.HostKVCache.__init__", _unpinned, HookType.BEFORE)
    if os.environ.get("KVWATCH_LAB_RECEIVES_ON_HOST"):
        _let_mooncake_receive_on_host()
    mha.transfer_kv_direct = mla.transfer_kv_direct = _copy
    mha.transfer_kv_all_layer_direct_lf_pf = _copy_to_pages
    mha.transfer_kv_per_layer_direct_pf_lf = _copy_from_pages
    native_hash._load_native_hash_module = lambda: SimpleNamespace(get_hash=_hash)
    stand_ins: dict[type, dict[str, object]] = {
        torch.cpu.Event: {"__init__": _nothing, "elapsed_time": lambda *_: 0.0},
        torch.cpu.Stream: {"synchronize": _nothing, "wait_event": _nothing},
    }
    for kind, methods in stand_ins.items():
        for name, method in methods.items():
            setattr(kind, name, method)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _unpinned(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    return args, kwargs | {"pin_memory": False}


def _let_mooncake_receive_on_host() -> None:
    """No transport that comes with SGLang can. This one then receives nowhere else."""
    from sglang.srt.disaggregation.mooncake import conn

    def with_host_buffers(original: Callable[..., Any], manager: Any) -> Any:
        args, names = vars(manager.kv_args), ("kv_data_ptrs", "kv_data_lens")
        on_device = {name: args[name] for name in names}
        args.update({name: args.get(f"host_{name}") or args[name] for name in names})
        try:
            return original(manager)
        finally:
            args.update(on_device)

    def is_drained(receiver: Any) -> Any:
        senders = len(receiver.bootstrap_infos or ())
        return receiver.kv_mgr.is_abort_release_safe(receiver.bootstrap_room, senders)

    def offer(*args: Any, destination: object = None, **kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    conn.MooncakeKVManager.supports_host_destination = True
    conn.MooncakeKVReceiver.supports_host_destination = True
    conn.MooncakeKVReceiver.is_abort_release_safe = is_drained
    for method in ("_kv_args_registrations", "_registration"):
        target = f"{conn.__name__}.MooncakeKVManager.{method}"
        HookRegistry.register(target, with_host_buffers, HookType.AROUND)
    HookRegistry.register(
        f"{conn.__name__}.MooncakeKVReceiver.send_metadata", offer, HookType.BEFORE
    )


def _copy(src_layers: Any, dst_layers: Any, src_indices: Any, dst_indices: Any, **_: Any) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def _copy_to_pages(
    src_ptrs: Any, dst_ptrs: Any, src_indices: Any, dst_indices: Any, page_size: int
) -> None:
    """The host has keys and values by page, layer and token."""
    layers = len(src_ptrs) // len(dst_ptrs)
    for number, source in enumerate(src_ptrs):
        place = (dst_indices // page_size, number % layers, dst_indices % page_size)
        dst_ptrs[number // layers][place] = source[src_indices]


def _copy_from_pages(
    src_ptrs: Any, dst_ptrs: Any, src_indices: Any, dst_indices: Any, layer_id: int, page_size: int
) -> None:
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        target[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]


def _hash(
    raw: Any, length: int, width: int, is_bigram: bool, prior: bytes | None, page_size: int | None
) -> str | list[str]:
    """SHA-256 of the last page's hash and this page's tokens, in 32 bits each."""
    tokens = np.array(raw, dtype="<u4")
    units = np.stack([tokens[:-1], tokens[1:]], 1) if is_bigram else tokens.reshape(-1, width)
    units, hashes = units[:length], []
    for first in range(0, length, page_size) if page_size else [0]:
        page = units[first : first + (page_size or length)]
        prior = hashlib.sha256((prior or b"") + page.tobytes()).digest()
        hashes.append(prior.hex())
    return hashes if page_size else hashes[0]
