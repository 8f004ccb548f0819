"""Descriptors that are held in reserve for the spool and the control file.

The database needs none, as it opens all of its own at the start.
"""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import TypeVar

_RESERVED = 16
_reserve: list[int] = []
Result = TypeVar("Result")


def refill() -> None:
    with contextlib.suppress(OSError):
        while len(_reserve) < _RESERVED:
            _reserve.append(os.open(os.devnull, os.O_RDONLY))


def with_reserve(work: Callable[[], Result]) -> Result:
    """`work` must be harmless to repeat: another thread may take the one that was freed for it."""
    while True:
        try:
            return work()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            try:
                os.close(_reserve.pop())
            except IndexError:
                raise error from None
