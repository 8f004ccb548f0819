"""How often a caller may ask."""

import threading
from collections.abc import Callable

from fastapi import HTTPException

_MAX_CALLERS = 10_000


class Rate:
    """A token bucket for each caller."""

    def __init__(self, what: str, per_s: int, burst: int, clock: Callable[[], float]) -> None:
        self._refusal = f"too many {what}: the limit is {per_s} a second, in bursts of {burst}"
        self._per_s = per_s
        self._burst = burst
        self._clock = clock
        self._lock = threading.Lock()
        self._buckets: dict[str, tuple[float, float]] = {}

    def spend(self, caller: str) -> None:
        with self._lock:
            now = self._clock()
            tokens, at = self._buckets.pop(caller, (self._burst, now))
            tokens = min(self._burst, tokens + (now - at) * self._per_s)
            self._buckets[caller] = (tokens - 1 if tokens >= 1 else tokens, now)
            if len(self._buckets) > _MAX_CALLERS:
                del self._buckets[next(iter(self._buckets))]
        if tokens < 1:
            raise HTTPException(429, self._refusal, {"Retry-After": "1"})
