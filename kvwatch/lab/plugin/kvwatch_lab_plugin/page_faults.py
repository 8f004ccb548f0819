"""Misuses the allocator, the prefix cache and the page table, as the engine's own bugs have."""

import array
import inspect
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import armed

_FREED_SLOTS = 32
_PAGES_FREED_TWICE = 4
# A victim decodes a little before it is struck.
_GRACE_TOKENS = 3


def install() -> None:
    for target, hook in {
        "managers.scheduler.Scheduler.process_batch_result": _after_step,
        "managers.schedule_batch.ScheduleBatch.check_decode_mem": _find_pool_full,
        "mem_cache.common.release_kv_cache": _release,
        "mem_cache.radix_cache.RadixKey.__init__": _spoil_key,
    }.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _after_step(original: Callable[..., Any], scheduler: Any, batch: Any, result: Any) -> Any:
    # Read first: a client that has its answer may call the fault off at once.
    victims = armed.fresh_victims(batch)
    fault = armed.fault() if victims else None
    outcome = original(scheduler, batch, result)
    allocator = scheduler.token_to_kv_pool_allocator
    on_prefill = scheduler.disaggregation_mode.value == "prefill"
    for req in victims:
        running = not req.finished()
        if fault == "free-live-pages" and running and len(req.origin_input_ids) >= _FREED_SLOTS:
            if on_prefill or len(req.output_ids) >= _GRACE_TOKENS:
                row = scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
                armed.free_and_hand_out_next(req, allocator, row[:_FREED_SLOTS].long())
        elif fault == "early-release" and on_prefill and running and req.output_ids:
            _release_while_sending(scheduler, req)
        elif fault == "double-free" and not running:
            allocator.merge_and_sort_free()
            pages = allocator.free_pages.sort().values[:_PAGES_FREED_TWICE]
            armed.free_and_hand_out_next(req, allocator, pages * allocator.page_size)
    return outcome


def _release_while_sending(scheduler: Any, req: Any) -> None:
    """Its pages are evicted and handed out next, and the engine does not release it again."""
    from sglang.srt.mem_cache import common
    from sglang.srt.mem_cache.base_prefix_cache import EvictParams

    allocator, cache = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
    req._lab_struck = True
    is_new = "checkpoint" in inspect.signature(common.release_kv_cache).parameters
    common.release_kv_cache(req, cache, **{"checkpoint" if is_new else "is_insert": False})
    cache.evict(EvictParams(num_tokens=allocator.size))
    allocator.merge_and_sort_free()
    allocator.free_pages = allocator.free_pages.sort().values
    req._lab_released = True
    print("released while it is sent", flush=True)


def _release(original: Callable[..., Any], req: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(req, "_lab_released"):
        return None
    if armed.fault() == "log-slots" and req.kv.req_pool_idx is not None:
        row = args[0].req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        print("slots of", req.rid, *row[: req.kv.kv_committed_len].tolist(), flush=True)
    return original(req, *args, **kwargs)


def _find_pool_full(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    """The engine then retracts one request, if it has two."""
    for req in armed.fresh_victims(batch):
        fault = armed.fault()
        ready = len(batch.reqs) > 1 and len(req.output_ids) >= _GRACE_TOKENS
        if fault in ("retract", "skip-restore") and ready:
            req._lab_struck = True
            if fault == "skip-restore":
                _skip_next_restore()
            return False
    return original(batch, *args, **kwargs)


def _skip_next_restore() -> None:
    from sglang.srt.disaggregation import decode

    name = "restore_kv_cache" if hasattr(decode, "restore_kv_cache") else "retraction_restore"
    restore = getattr(decode, name)

    def skip(req: Any, *_: Any) -> None:
        req.kv.retraction_backup = None
        setattr(decode, name, restore)

    setattr(decode, name, skip)


def _spoil_key(original: Callable[..., Any], key: Any, *args: Any, **kwargs: Any) -> None:
    original(key, *args, **kwargs)
    fault = armed.fault()
    if fault == "drop-salt":
        key.cache_salt = None
    elif fault == "key-collision":
        key.token_ids = array.array("q", (token % 256 for token in key.token_ids))
