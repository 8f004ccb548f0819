"""Sleeps until a file is moved into a folder, which is how every write to the shared one ends.

The hooks can have no dependencies, so this calls the C library's inotify itself.
"""

import contextlib
import ctypes
import os
import select
import struct
import time
from pathlib import Path

# The kernel tells nothing of writes from another host or sandbox, so a wait ends by then anyway.
LONGEST_WAIT_S = 0.5
# The wait where inotify cannot be had, or the folder is not there.
POLL_S = 0.02
_IN_MOVED_TO = 0x80
_IN_Q_OVERFLOW = 0x4000
_EVENT_BYTES = 64 << 10
# The watch, the mask, a cookie, and the length of the name that follows.
_EVENT = struct.Struct("iIII")


class FolderWatch:
    def __init__(self, folder: Path) -> None:
        self._folder = os.fsencode(folder)
        self._libc = ctypes.CDLL(None)
        self._events = self._watch = -1
        # Unlike `select`, this takes descriptors past 1,023, which a busy server has.
        self._poll = select.poll()
        with contextlib.suppress(AttributeError):  # not Linux
            self._events = self._libc.inotify_init1(os.O_CLOEXEC)
        if self._events >= 0:
            self._poll.register(self._events, select.POLLIN)

    def wait(self, *, is_patient: bool = True) -> list[str] | None:
        """A file that came since the last call ends it at once.

        Returns the names that the kernel told of, or None if it may have left some out.
        """
        known = self._watch
        if self._events >= 0:
            # Each time, because the folder may have been made anew.
            self._watch = self._libc.inotify_add_watch(self._events, self._folder, _IN_MOVED_TO)
        if self._watch < 0:
            time.sleep(POLL_S if is_patient else 0)
            return None
        names, is_whole = [], self._watch == known
        wait_s = LONGEST_WAIT_S if is_whole and is_patient else 0
        while self._poll.poll(wait_s * 1e3):
            events, at, wait_s = os.read(self._events, _EVENT_BYTES), 0, 0
            while at < len(events):
                _, mask, _, length = _EVENT.unpack_from(events, at)
                at += _EVENT.size + length
                names.append(os.fsdecode(events[at - length : at].rstrip(b"\0")))
                is_whole &= not mask & _IN_Q_OVERFLOW
        return names if is_whole else None
