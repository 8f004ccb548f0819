"""Gives a forward pass the wrong inputs, or a request another's sampled token."""

import re
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import armed

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_BACKEND = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
# A victim decodes a little before it is struck.
_GRACE_STEPS = 3
# By request id.
_steps: dict[str, int] = {}


def install() -> None:
    HookRegistry.register(f"{_RUNNER}.forward", _forward, HookType.BEFORE)
    HookRegistry.register(f"{_RUNNER}.sample", _sample, HookType.AROUND)
    HookRegistry.register(f"{_BACKEND}.init_forward_metadata", _shift_rows, HookType.BEFORE)


def _victim(batch: Any) -> int | None:
    prefix = armed.setting()["victims"]
    return next((place for place, rid in enumerate(batch.rids) if rid.startswith(prefix)), None)


def _rows(runner: Any, batch: Any) -> tuple[int, int] | None:
    """The places of a victim and of another request, in a decode step that has both."""
    is_step = batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify()
    if runner.is_draft_worker or not is_step:
        return None
    if len(batch.rids) < 2 or (victim := _victim(batch)) is None:
        return None
    return victim, int(victim == 0)


def _is_due(batch: Any, victim: int) -> bool:
    """Once for each."""
    rid = batch.rids[victim]
    _steps[rid] = _steps.get(rid, 0) + 1
    return _steps[rid] == _GRACE_STEPS


def _take(batch: Any, name: str, place: int, other: int) -> None:
    """In a copy, as the scheduler keeps the tensor."""
    setattr(batch, name, changed := getattr(batch, name).clone())
    changed[place] = changed[other]


def _forward(runner: Any, forward_batch: Any, *_: Any, **__: Any) -> None:
    batch, fault = forward_batch, armed.fault()
    if fault is None or runner.is_draft_worker:
        return
    if fault == "stale-prompt" and batch.forward_mode.is_extend_without_speculative():
        if _victim(batch) == 0:
            batch.input_ids = batch.input_ids.flip(0)
        return
    if fault == "stale-token" and len(batch.rids) == 1 and batch.forward_mode.is_decode():
        # Ranks and stages share requests out, so it may have no neighbour.
        if _victim(batch) == 0 and _is_due(batch, 0):
            batch.input_ids = batch.input_ids ^ 1
        return
    if fault == "wrong-sample" or not (rows := _rows(runner, batch)):
        return
    (victim, other), table = rows, runner.req_to_token_pool.req_to_token
    width, own = len(batch.input_ids) // len(batch.rids), batch.req_pool_indices[victim]
    if batch.input_ids[victim * width] == batch.input_ids[other * width] and fault == "stale-token":
        return
    if not _is_due(batch, victim):
        return
    by_token = {
        "stale-token": "input_ids",
        "wrong-position": "positions",
        "wrong-slot": "out_cache_loc",
    }
    if fault in by_token:
        _take(batch, by_token[fault], victim * width, other * width)
    elif fault == "wrong-pool-index":
        _take(batch, "req_pool_indices", victim, other)
    elif fault == "wrong-table-entry":
        table[own, 5:21] = table[batch.req_pool_indices[other], 5:21]
    elif fault == "late-token":
        named = re.search(r"-at(\d+)-", batch.rids[victim])
        place = int(named[1]) if named else 0
        _write_a_token(runner, table[own, place], batch.out_cache_loc[other])


def _write_a_token(runner: Any, slot: Any, like: Any) -> None:
    """As the last step of a request that had the page before."""
    pool = runner.token_to_kv_pool
    for buffer in (*pool.k_buffer, *pool.v_buffer):
        buffer[slot] = 8 * buffer[like - 1]


def _sample(original: Callable[..., Any], runner: Any, logits: Any, batch: Any, **more: Any) -> Any:
    token_ids = original(runner, logits, batch, **more)
    rows = _rows(runner, batch) if armed.fault() == "wrong-sample" else None
    if rows and token_ids[rows[0]] != token_ids[rows[1]] and _is_due(batch, rows[0]):
        token_ids[rows[0]] = token_ids[rows[1]]
    return token_ids


def _shift_rows(_backend: Any, forward_batch: Any) -> None:
    """Each request gets the row before its own, which an earlier request has filled."""
    if forward_batch.forward_mode.is_decode() and armed.fault() == "wrong-row":
        forward_batch.req_pool_indices = forward_batch.req_pool_indices - 1
