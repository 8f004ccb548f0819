"""Deletes old findings. Their age is how long the agent has run since it stored them.

No wall clock has a say, so one that is wrong, here or in an engine, deletes nothing.
"""

import contextlib
import time
from collections.abc import Callable

from kvwatch.agent.model.wire import Record
from kvwatch.agent.storage.database import Database
from kvwatch.core.messages import FormatError

_NAMESPACE, _KEY = "retention", "ages"
# A finding outlives its time by one such part of it at most.
_PARTS = 100


class _Ages(Record):
    # Youngest last: the newest finding at some moment, and how long ago that was.
    marks: tuple[tuple[int, float], ...] = ()


class Retention:
    def __init__(self, db: Database, clock: Callable[[], float]) -> None:
        self._db = db
        self._clock = clock
        self._last_step = clock()
        self._ages = _Ages()
        with contextlib.suppress(KeyError, FormatError):
            self._ages = _Ages.decode(db.records(_NAMESPACE)[_KEY])

    def step(self, keep: int, keep_s: float) -> None:
        newest, now = self._db.last_sequence(), self._clock()
        marks = [(last, age_s + now - self._last_step) for last, age_s in self._ages.marks]
        expired = [mark for mark in marks if mark[1] >= keep_s][-1:]
        marks = expired + [mark for mark in marks if mark[1] < keep_s]
        last, age_s = marks[-1] if marks else (0, keep_s)
        if newest > last and age_s >= keep_s / _PARTS:
            marks.append((newest, 0.0))
        self._ages, self._last_step = _Ages(marks=tuple(marks)), now
        while self._db.prune(keep, expired[0][0] if expired else 0):
            time.sleep(0.01)  # lets a finding have the database
        if marks != expired:
            self._db.save_record(_NAMESPACE, _KEY, self._ages)
