"""Runs queued work on a bounded number of threads, which last only while there is some."""

import collections
import threading
from collections.abc import Callable

from kvwatch.agent.process.urgency import give_way
from kvwatch.core.log import log

Work = Callable[[], None]


class WorkQueue:
    def __init__(self, spawn: Callable[[Work], None], *, is_newest_first: bool = False) -> None:
        self._spawn = spawn
        self._lock = threading.Lock()
        self._queue: collections.deque[Work] = collections.deque()
        self._take = self._queue.pop if is_newest_first else self._queue.popleft
        self._threads = 0

    def add(self, work: Work, most_threads: int) -> None:
        with self._lock:
            self._queue.append(work)
            if self._threads >= most_threads:
                return
            self._threads += 1
        try:
            self._spawn(self._run)
        except RuntimeError:  # the system has no thread to give
            self._run()

    def _run(self) -> None:
        while True:
            give_way()
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                work = self._take()
            try:
                work()
            except Exception:
                log.exception("Queued work failed")
