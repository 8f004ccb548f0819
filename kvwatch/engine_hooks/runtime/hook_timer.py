"""Measures what the hooks cost, in one second of every ten.

For the other nine the hooks run bare: the writer's thread swaps the timed functions in and out, so
a step does not even test a flag.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

_WINDOW_S = 1.0
_PAUSE_S = 9.0


class HookTimer:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.on_change: Callable[[], None] = lambda: None
        # For whoever swaps the functions.
        self.lock = threading.Lock()
        # Both as of the last window's end, so that their ratio is right. Replaced whole.
        self.totals: tuple[dict[str, float], float] = ({}, 0.0)
        self._clock = clock
        self.busy_s: dict[str, float] = {}
        self._is_timing = False
        self._since = float("-inf")

    def timed(self, hook: str, function: Callable[..., object]) -> Callable[..., object]:
        busy_s, clock = self.busy_s, self._clock

        def wrapper(*args: Any, **kwargs: Any) -> object:
            began = clock()
            try:
                return function(*args, **kwargs)
            finally:
                busy_s[hook] += clock() - began

        return wrapper if self._is_timing else function

    def tick(self) -> None:
        now = self._clock()
        if now - self._since < (_WINDOW_S if self._is_timing else _PAUSE_S):
            return
        self._is_timing = not self._is_timing
        self.on_change()
        if not self._is_timing:
            self.totals = (dict(self.busy_s), self.totals[1] + now - self._since)
        self._since = now
