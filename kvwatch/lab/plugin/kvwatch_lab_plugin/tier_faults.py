"""Makes the copies between the device, the host and storage go wrong, and still count as done."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import armed

_HOST = "sglang.srt.mem_cache.pool_host.base.HostKVCache"
_CONTROLLER = "sglang.srt.managers.cache_controller.HiCacheController"
_REMEMBERED = 64
_late_copies: list[Callable[[], None]] = []
# The host's slots, and the keys, that were written last.
_last_slots: list[torch.Tensor] = []
_last_keys = collections.deque[str](maxlen=_REMEMBERED)


def install() -> None:
    hooks: dict[str, Callable[..., Any]] = {
        f"{_HOST}.backup_from_device_all_layer_physical": _to_host,
        f"{_HOST}.load_to_device_per_layer_physical": _from_host,
        f"{_CONTROLLER}._generic_page_set": _to_storage,
        f"{_CONTROLLER}._page_set_zero_copy": _to_storage,
        f"{_CONTROLLER}._generic_page_get": _from_storage,
        f"{_CONTROLLER}._page_get_zero_copy": _from_storage,
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _to_host(original: Callable[..., Any], host: Any, pool: Any, slots: Any, *rest: Any) -> None:
    _last_slots[:] = [slots]
    if armed.fault() == "freed-in-copy":
        _late_copies.append(lambda: original(host, pool, slots, *rest))
    else:
        original(host, pool, slots, *rest)


def _from_host(
    original: Callable[..., Any], host: Any, pool: Any, slots: Any, *rest: Any, **named: Any
) -> None:
    fault = armed.fault()
    while _late_copies:
        _late_copies.pop(0)()
    if fault == "wrong-host-page" and _last_slots:
        slots = _last_slots[0].repeat(len(slots))[: len(slots)]
    if fault != "skip-load":
        original(host, pool, slots, *rest, **named)


def _to_storage(original: Callable[..., Any], controller: Any, keys: list[str], *rest: Any) -> Any:
    _last_keys.extend(keys)
    return original(controller, keys, *rest)


def _from_storage(
    original: Callable[..., Any], controller: Any, operation: Any, keys: list[str], *rest: Any
) -> Any:
    if armed.fault() == "wrong-entry" and _last_keys:
        keys = (list(_last_keys) * len(keys))[-len(keys) :]
    return original(controller, operation, keys, *rest)
