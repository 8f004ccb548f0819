"""Misuses the pools of sliding windows and of recurrent state."""

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import armed

_GRACE_TOKENS = 3


def install() -> None:
    result = "sglang.srt.managers.scheduler.Scheduler.process_batch_result"
    HookRegistry.register(result, _free_live_state, HookType.AFTER)
    copy = "sglang.srt.mem_cache.kv.state_storage.StateStorage.copy"
    HookRegistry.register(copy, _copy_state, HookType.AROUND)


def _free_live_state(_outcome: Any, scheduler: Any, batch: Any, _result: Any) -> None:
    allocator = scheduler.token_to_kv_pool_allocator
    for req in armed.fresh_victims(batch):
        is_due = not req.finished() and len(req.output_ids) >= _GRACE_TOKENS
        if not (is_due and armed.fault() == "free-live-state"):
            continue
        req._lab_struck = True
        if allocator.state is not None:
            slots, own = allocator.state.slots, req.kv.mamba_pool_idx.view(1)
            slots.free(own)
            slots.free_slots = armed.with_its_count_mended(slots.free_slots.roll(1), 1)
        else:
            last = req.kv.kv_committed_len - 1 - allocator.page_size
            row = scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
            slots = allocator.translate_loc_from_full_to_swa(row[last : last + 1].long())
            armed.free_and_hand_out_next(req, allocator.swa_attn_allocator, slots)


def _copy_state(original: Callable[..., Any], *args: Any) -> None:
    if armed.fault() != "skip-state-copy":
        original(*args)
