"""The steps of the spool's two threads: the one that latches, and the one that stores."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from kvwatch.agent.intake.intake import Intake
from kvwatch.agent.loops import TICK_S
from kvwatch.agent.storage.backlog import Backlog
from kvwatch.core.folder_watch import FolderWatch

# The kernel does not tell of every file, so the spool is listed too. A long list takes its time,
# and is left to the thread that stores. Only one past the hooks' limit is listed less often.
_LONG_LIST = 2_000
_LISTED_A_TICK = 10_000
_HEAD_START_S = 0.1


class SpoolWatch:
    def __init__(
        self, spool: Path, backlog: Backlog, intake: Intake, clock: Callable[[], float]
    ) -> None:
        self._watch = FolderWatch(spool)
        self._backlog = backlog
        self._intake = intake
        self._clock = clock
        self._has_begun = False

    def _begin(self) -> None:
        """The first answer knows what waited on disk, unless that would keep it waiting."""
        deadline = self._clock() + _HEAD_START_S
        self._watch.wait(is_patient=False)
        self._backlog.look()
        while not self._backlog.is_skimmed:
            self._intake.skim()
            if self._clock() >= deadline:
                break

    def latch(self) -> None:
        """It waits for a file itself, but for the first time."""
        if not self._has_begun:
            self._has_begun = True
            self._begin()
            return
        names = self._watch.wait(is_patient=self._backlog.is_skimmed)
        self._backlog.announce(names or ())
        is_due = len(self._backlog) < _LONG_LIST and self._unlisted_s() >= 0.9 * TICK_S
        try:
            if names is None or is_due:
                self._backlog.look()
        finally:
            if not (self._backlog.is_skimmed and self._backlog.is_read):
                self._intake.skim()

    def store(self) -> None:
        waiting = len(self._backlog)
        ticks = max(0.9, waiting / _LISTED_A_TICK)
        if waiting >= _LONG_LIST and self._unlisted_s() >= ticks * TICK_S:
            with contextlib.suppress(OSError):  # the other thread says so
                self._backlog.look()
            self._intake.skim()
        has_more = self._intake.store_some()
        if not has_more and (failure := self._intake.failure):
            raise failure
        if has_more:
            time.sleep(0.001)  # Python's locks are not fair, and others wait for the intake's
            self._intake.wake.set()

    def _unlisted_s(self) -> float:
        return self._clock() - self._backlog.listed_at
