"""Keeps an engine alive that starts under a latch.

Every front end kills the engine if its warm-up is refused. To the scheduler a warm-up is a request
like any other, and whatever exempted it could be copied by a client. So it is not sent.
"""

import threading
from collections.abc import Callable
from typing import Any

from kvwatch.engine_hooks.runtime.reporter import Reporter

# Takes the server's arguments, and returns whether it succeeded.
WarmUp = Callable[[Any], bool]


class _Thread(threading.local):
    is_warming = False
    was_spared = False


class WarmUps:
    def __init__(self, is_latched: Callable[[], bool], reporter: Reporter) -> None:
        self._is_latched = is_latched
        self._reporter = reporter
        self._thread = _Thread()

    def guarded(self, warm_up: WarmUp, mark_up: Callable[[Any], None] | None = None) -> WarmUp:
        """`mark_up` does what a warm-up that succeeds does besides returning."""

        def run(server_args: Any) -> bool:
            if not self._skips():
                self._thread.is_warming, self._thread.was_spared = True, False
                try:
                    succeeded = warm_up(server_args)
                finally:
                    self._thread.is_warming = False
                if succeeded or not self._thread.was_spared:
                    return succeeded
            if mark_up:
                mark_up(server_args)
            return True

        return run

    def spares_engine(self) -> bool:
        """Asked as the engine is about to kill itself: did a latch cut this warm-up short?"""
        self._thread.was_spared = self._thread.is_warming and self._is_latched()
        return self._thread.was_spared

    def _skips(self) -> bool:
        try:
            return self._is_latched()
        except Exception as error:  # this runs on the engine's thread, outside any guard
            self._reporter.hook_failed("warm_up", error)
            return False
