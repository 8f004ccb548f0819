"""Frees the other half of each request that a disabled node refuses.

The router sends a request to both roles and answers only when both have. Left alone, the other
node waits five minutes for this one, and the client waits with it.
"""

import heapq
import itertools
import threading
import time
from collections.abc import Callable

from kvwatch.engine_hooks.runtime.reporter import Reporter

# Tells the peer to give up. Returns True once it is certain that the peer has heard.
Notify = Callable[[], bool]

# The peer may get its half much later than we get ours, and ignores word of an unknown request.
_PAUSES_S = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)
MAX_WAITING = 10_000


class PeerAborter:
    def __init__(self, reporter: Reporter, clock: Callable[[], float] = time.monotonic) -> None:
        self._reporter = reporter
        self._clock = clock
        self._changed = threading.Condition()
        self._order = itertools.count()
        # When it is due, a tie-breaker, the attempts made, and what to call.
        self._waiting: list[tuple[float, int, int, Notify]] = []

    def start(self) -> None:
        threading.Thread(target=self._run, name="kvwatch-peers", daemon=True).start()

    def release(self, notify: Notify, attempts: int = 0) -> None:
        """Past the limit, the peer is left to its own time-out."""
        with self._changed:
            if attempts < len(_PAUSES_S) and len(self._waiting) < MAX_WAITING:
                due = self._clock() + _PAUSES_S[attempts]
                heapq.heappush(self._waiting, (due, next(self._order), attempts, notify))
                self._changed.notify()

    def notify_due(self) -> None:
        while True:
            with self._changed:
                if not self._waiting or self._waiting[0][0] > self._clock():
                    return
                _, _, attempts, notify = heapq.heappop(self._waiting)
            try:
                if not notify():
                    self.release(notify, attempts + 1)
            except Exception as error:
                self._reporter.hook_failed("peers", error)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait(self._waiting[0][0] - self._clock() if self._waiting else None)
            self.notify_due()
