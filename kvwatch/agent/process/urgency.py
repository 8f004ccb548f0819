"""Lets urgent work have the interpreter.

Python's threads have no priorities. One that makes a system call gives up the interpreter, and
waits a whole turn for each busy thread to get it back. A latch makes dozens of such calls, and
listing a folder makes one for each file. So bulk work stops between its pieces instead.
"""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_TURN_S = 0.0005
# Urgent work may hang on a disk, never end, or need a lock that the waiting thread holds.
_LONGEST_WAIT_S = 0.1
# A thread that makes quick system calls takes the interpreter back before a waiting one has woken,
# time after time. So all bulk work rests together at the start of each period, and `/readyz` runs.
_PERIOD_S, _REST_S = 0.01, 0.002
# A full collection of garbage stops every thread. It is due after so many lesser ones, and waits
# for a calm moment until so many.
_COLLECTION_DUE, _COLLECTION_FORCED = 1000, 100_000
_changed = threading.Condition()
_urgent: set[int] = set()
Piece = TypeVar("Piece")


def tune_interpreter() -> None:
    """For when everything is imported, which no later collection of garbage then has to walk."""
    sys.setswitchinterval(_TURN_S)
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTION_FORCED)


def collect_garbage_if_due() -> None:
    if gc.get_count()[2] >= _COLLECTION_DUE:
        gc.collect()


@contextlib.contextmanager
def urgent() -> Iterator[None]:
    thread = threading.get_ident()
    is_outermost = thread not in _urgent
    _urgent.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            with _changed:
                _urgent.discard(thread)
                _changed.notify_all()


def give_way() -> None:
    if threading.get_ident() in _urgent:
        return
    if _urgent:
        with _changed:
            _changed.wait_for(lambda: not _urgent, _LONGEST_WAIT_S)
    elif (rest_s := _REST_S - time.monotonic() % _PERIOD_S) > 0:
        time.sleep(rest_s)


def giving_way(pieces: Iterable[Piece], every: int = 1) -> Iterator[Piece]:
    for number, piece in enumerate(pieces, 1):
        yield piece
        if number % every == 0:
            give_way()
