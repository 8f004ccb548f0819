"""The findings that a rank has yet to write, arranged so that no flood shuts out a leak."""

import collections
import threading
from collections.abc import Callable
from pathlib import Path

from kvwatch.core.findings import CROSS_REQUEST, Finding

# The policy needs this many at most to act, and that many of each sort always have a place.
ASSURED = 3
# Findings of one sort lead to the same decision. Its first part is true of those that are no leaks.
Sort = tuple[object, ...]


class FindingQueue:
    """Any thread may add. One thread writes, and holds no lock while it does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[Sort, collections.deque[Finding]] = {}
        self._count = 0
        self._enables = 0
        # The files that were written although the spool was full.
        self._beyond: dict[Sort, list[Path]] = {}

    def __len__(self) -> int:
        return self._count

    def add(self, finding: Finding, limit: int) -> Finding | None:
        """Returns the one that is lost for want of room, which may be this one."""
        kind, lost = finding.kind, None
        sort = (kind not in CROSS_REQUEST, kind, finding.blocked, finding.mode, self._enables)
        with self._lock:
            if self._count >= limit:
                long = [s for s, line in self._lines.items() if len(line) > ASSURED]
                # What is no leak goes first, and then the longest line pays.
                payer = max(long, key=lambda s: (s[0], len(self._lines[s])), default=None)
                is_assured = len(self._lines.get(sort, ())) < ASSURED
                if not (is_assured or (payer and payer[0] and not sort[0])):
                    return finding
                if payer:
                    lost = self._lines[payer].pop()
                    self._count -= 1
            self._lines.setdefault(sort, collections.deque()).append(finding)
            self._count += 1
        return lost

    def write(self, room: int, put: Callable[[Finding], Path]) -> None:
        """The sorts take turns, leaks first. With no `room`, each has only its assured places."""
        there = {sort: [p for p in paths if p.exists()] for sort, paths in self._beyond.items()}
        self._beyond = {sort: paths for sort, paths in there.items() if paths}
        done: set[Sort] = set()
        for _ in range(self._count):
            with self._lock:
                ready = [
                    sort
                    for sort in self._lines
                    if room > 0 or len(self._beyond.get(sort, ())) < ASSURED
                ]
                if not ready:
                    return
                done = done if set(ready) - done else set()
                sort = min((s for s in ready if s not in done), key=lambda s: bool(s[0]))
                line = self._lines[sort]
            path = put(line[0])
            with self._lock:
                line.popleft()
                self._count -= 1
                if not line:
                    del self._lines[sort]
            done.add(sort)
            if (room := room - 1) < 0:
                self._beyond.setdefault(sort, []).append(path)

    def note_enable(self) -> None:
        """For a model that is back in service, which no earlier finding can latch again."""
        self._enables += 1
