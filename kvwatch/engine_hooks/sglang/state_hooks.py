"""Tells the ledger of the pools that hold sliding windows and recurrent state."""

from collections.abc import Callable
from typing import Any

import torch

from kvwatch.detectors.interface import Sink
from kvwatch.detectors.ledger.ledger import Ledger
from kvwatch.detectors.ledger.state_pools import RecurrentLedger, WindowLedger
from kvwatch.engine_hooks.sglang import memory


def window_allocator(scheduler: Any) -> Any:
    return getattr(scheduler.token_to_kv_pool_allocator, "swa_attn_allocator", None)


def recurrent_state(scheduler: Any) -> Any:
    return getattr(scheduler.token_to_kv_pool_allocator, "state", None)


def is_plain(scheduler: Any) -> bool:
    allocator, state = scheduler.token_to_kv_pool_allocator, recurrent_state(scheduler)
    if state is not None:
        return state.ckpt_pool is None and type(state.slots).__name__ == "MambaSlotAllocator"
    is_by_request = getattr(allocator.get_kvcache(), "request_window", None) is not None
    is_ring = is_by_request or getattr(allocator, "swa_req_ring", False)
    return bool(window_allocator(scheduler) and scheduler.sliding_window_size and not is_ring)


def freeing_window(scheduler: Any) -> list[tuple[Any, str]]:
    allocator = window_allocator(scheduler)
    return [memory.free_method(allocator)] if allocator else []


def window_storages(scheduler: Any) -> list[Any]:
    from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

    pools = (scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    return [kv_storage_of(*pools)] if window_allocator(scheduler) else []


def slot_allocators(scheduler: Any) -> list[Any]:
    return [] if (state := recurrent_state(scheduler)) is None else [state.slots]


def slot_pools(scheduler: Any) -> list[Any]:
    return [] if (state := recurrent_state(scheduler)) is None else [state.pool]


class _Window:
    def __init__(self, scheduler: Any) -> None:
        self._allocator = allocator = window_allocator(scheduler)
        self.count = allocator.size // allocator.page_size
        self.tokens = int(scheduler.sliding_window_size)
        self.mapping = scheduler.token_to_kv_pool_allocator.full_to_swa_index_mapping

    def evicted_tokens(self, seq: Any) -> int:
        return int(max(seq.req().kv.window_evicted_seqlens.values(), default=0))

    def free_slots(self) -> torch.Tensor:
        return memory.free_list(self._allocator)

    def set_free_slots(self, slots: torch.Tensor) -> None:
        memory.set_free_list(self._allocator, slots)


class _Recurrent:
    def __init__(self, scheduler: Any) -> None:
        self._allocator = recurrent_state(scheduler).slots
        self.count = int(self._allocator.size)
        self.by_row = scheduler.req_to_token_pool.req_index_to_mamba_index_mapping

    def free_slots(self) -> torch.Tensor:
        slots: torch.Tensor = self._allocator.free_slots
        return slots

    def set_free_slots(self, slots: torch.Tensor) -> None:
        self._allocator.free_slots = slots


class WindowHooks:
    def __init__(
        self, scheduler: Any, ledger: Ledger, sink: Sink, end_ledger: Callable[[], None]
    ) -> None:
        self._kv, self._end_ledger = ledger.pools[memory.KV], end_ledger
        self._window = WindowLedger(self._kv.tracker, _Window(scheduler), sink)
        self._kv.state_pools.append(self._window)

    def failed(self, _hook: str) -> None:
        self._end_ledger()

    def before_free_window(self, allocator: Any, *page_ids: Any, **named: Any) -> None:
        if memory.really_frees(allocator):
            self._window.freed(torch.cat([*page_ids, *named.values()]))

    def after_clear(self, *_: Any) -> None:
        self._window.cleared()

    def before_cache(self, *_: Any, **__: Any) -> None:
        self._window.flush_pending()

    def after_move_window(
        self, _result: Any, _storage: Any, _name: str, kept: Any, *_: Any
    ) -> None:
        self._window.bound(kept, is_loaded=False)

    def after_load_window(
        self, _result: Any, _storage: Any, _name: str, main: Any, *_: Any
    ) -> None:
        self._window.bound(main, is_loaded=True)


class RecurrentHooks:
    """The pass itself clears and copies slots, on its own stream. Only that it did is taken."""

    def __init__(
        self, scheduler: Any, ledger: Ledger, sink: Sink, end_ledger: Callable[[], None]
    ) -> None:
        self._ledger, self._kv, self._end_ledger = ledger, ledger.pools[memory.KV], end_ledger
        self._state = RecurrentLedger(self._kv.tracker, _Recurrent(scheduler), sink)
        self._kv.state_pools.append(self._state)
        self._is_one_stage = memory.is_pipelined(scheduler)
        # What the batch asks for, and for how many slots the pass has done so.
        self._to_clear: Any = None
        self._to_copy: tuple[Any, Any] = (None, None)
        self._cleared = self._copied = 0

    def failed(self, _hook: str) -> None:
        self._end_ledger()

    def after_allocate_state(self, slots: Any, *_: Any, **__: Any) -> None:
        if slots is not None:
            self._state.allocated(slots)

    def before_free_state(self, _allocator: Any, free_index: Any, **_: Any) -> None:
        self._state.freed(free_index)

    def after_clear_states(self, *_: Any) -> None:
        self._state.cleared()

    def after_zero_state(self, _result: Any, _pool: Any, indices: Any) -> None:
        self._cleared += len(indices)

    def after_copy_state(self, _result: Any, _pool: Any, src_indices: Any, *_: Any) -> None:
        self._copied += len(src_indices)

    def before_launch(self, _scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._to_clear, self._cleared, self._copied = batch.mamba_clear_indices, 0, 0
        self._to_copy = (batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices)

    def after_launch(self, _result: Any, _scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
        if not self._is_one_stage:
            self._begun(batch)

    def after_launch_stage(
        self, _result: Any, _scheduler: Any, _id: int, batch: Any, *_: Any
    ) -> None:
        self._begun(batch)

    def _begun(self, batch: Any) -> None:
        if batch.forward_mode.is_extend():
            cleared, copied = self._to_clear, self._to_copy
            self._state.begun(
                cleared if cleared is not None and self._cleared >= len(cleared) else None,
                copied if copied[0] is not None and self._copied >= len(copied[0]) else None,
            )
            self._kv.submit_flags(self._ledger.step)


def hooks_for(scheduler: Any) -> type[WindowHooks] | type[RecurrentHooks]:
    return WindowHooks if recurrent_state(scheduler) is None else RecurrentHooks
