"""Keeps requests in the scheduler's waiting queue, as a loaded engine does."""

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import armed


def install() -> None:
    for target, hook in {
        "managers.scheduler.Scheduler._get_new_batch_prefill_raw": _next_prefill,
        "disaggregation.decode.SchedulerDisaggregationDecodeMixin.get_new_prebuilt_batch": _admit,
    }.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _is_stalled(scheduler: Any) -> bool:
    """Logs how many requests wait, whenever that changes."""
    waiting = len(scheduler.waiting_queue)
    if not waiting or armed.fault() != "stall":
        scheduler._lab_waiting = 0
        return False
    if waiting != getattr(scheduler, "_lab_waiting", 0):
        scheduler._lab_waiting = waiting
        print(f"stalled with {waiting} waiting", flush=True)
    return True


def _next_prefill(original: Callable[..., Any], scheduler: Any, **kwargs: Any) -> Any:
    if _is_stalled(scheduler):
        return None, kwargs["running_batch"]
    return original(scheduler, **kwargs)


def _admit(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    return None if _is_stalled(scheduler) else original(scheduler, *args, **kwargs)
