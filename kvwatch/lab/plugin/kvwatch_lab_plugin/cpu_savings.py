"""Saves processor time, of which a lab with several engines has too little."""

import multiprocessing
import os
import time
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_PAUSE_S = 0.002


def install() -> None:
    if os.environ.get("KVWATCH_LAB_SAVES_CPU"):
        configure = "sglang.srt.entrypoints.engine._set_envs_and_config"
        HookRegistry.register(configure, _fork, HookType.AFTER)
        on_idle = "sglang.srt.managers.scheduler.Scheduler.on_idle"
        HookRegistry.register(on_idle, _pause, HookType.AFTER)


def _fork(*_: Any, **__: Any) -> None:
    """Only a GPU makes spawning necessary, and each spawned process imports SGLang again."""
    multiprocessing.set_start_method("fork", force=True)


def _pause(*_: Any, **__: Any) -> None:
    """A scheduler that waits for its peer would spin, and take a core from that peer."""
    time.sleep(_PAUSE_S)
