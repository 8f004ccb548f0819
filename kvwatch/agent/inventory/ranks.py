"""Tracks the engine ranks that report through the shared folder, and notices their silence.

Each pod that crashes leaves its reports behind, so there is a limit to those that are read and kept
without a sign of life. A report that is being rewritten is always read.
"""

import contextlib
import heapq
import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kvwatch.agent.model.node import blind_finding, new_id
from kvwatch.agent.process.urgency import giving_way
from kvwatch.core.findings import Finding
from kvwatch.core.folder import Folder
from kvwatch.core.messages import FormatError
from kvwatch.core.reports import SILENT_AFTER_S, EngineReport, Shutdown
from kvwatch.engines import hook_files

LIVE, SILENT, STOPPED = "live", "silent", "stopped"
MAX_DEAD_RANKS = 128
TOO_MANY_DEAD = (
    f"more than {MAX_DEAD_RANKS} ranks went silent without shutting down,"
    " and the oldest reports were deleted"
)
_FORGET_AFTER_S = {SILENT: 3600.0, STOPPED: 60.0}


@dataclass(frozen=True)
class RankStatus:
    report: EngineReport
    state: str
    # By the time that the agent was awake, so neither its sleep nor a clock's jump is silence.
    last_heard: float


@dataclass
class _File:
    # Reading reports is most of an idle agent's work, so one is read only when this changes.
    version: tuple[int, ...]
    # When the agent last saw it change, or first saw it.
    noticed: float
    # The same, but for a file that was already old then.
    written: float
    has_changed: bool = False
    is_read: bool = False
    report: EngineReport | None = None
    error: Exception | None = None
    # For a rank that has restarted: the word of shutdown that was meant for its earlier run.
    spent: Shutdown | None = None

    @property
    def was_tried(self) -> bool:
        return bool(self.report or self.error)


class Ranks:
    def __init__(self, folder: Folder, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder = folder
        self._clock = clock
        # Both by the file's name.
        self._files: dict[str, _File] = {}
        self._known: dict[str, RankStatus] = {}
        self._live: list[EngineReport] = []
        self._last_gagged = float("-inf")
        # The identity of the finding about deleted reports, and when it ends.
        self._overflow = ("", float("-inf"))

    def all(self) -> list[RankStatus]:
        return list(self._known.values())

    def live(self) -> list[EngineReport]:
        return list(self._live)

    def refresh(self, *, can_write: bool = True) -> list[Finding]:
        """While the folder cannot be written, its fault is reported, and no rank's silence."""
        now, listed = self._clock(), set(hook_files.names_in(self._folder.engines))
        self._last_gagged = self._last_gagged if can_write else now
        # A rank whose file was deleted is still expected to speak.
        names = {name for name in listed if name.endswith(".json")} | self._known.keys()
        self._files = {
            name: file for name in giving_way(names, 100) if (file := self._look_at(name, now))
        }
        for name in giving_way(self._worth_reading(now, listed)):
            self._read(name, now)

        reports = {name: file.report for name, file in self._files.items() if file.report}
        shutdowns = {
            engine: hook_files.shutdown_of(self._folder, engine)
            for engine in {report.facts.engine for report in reports.values()}
            if self._folder.shutdown(engine).name in listed
        }
        known = {
            name: self._status(name, report, shutdowns.get(report.facts.engine), now)
            for name, report in sorted(reports.items())
        }
        expired = {
            name
            for name, rank in known.items()
            if self._unheard_s(name, now) > _FORGET_AFTER_S.get(rank.state, float("inf"))
        }
        surplus = {name for name in self._surplus(known) if self._is_overdue(name, now)}
        if any(_shutdown_name(name) not in listed for name in surplus):
            identity, until = self._overflow
            self._overflow = (identity if now < until else new_id(), now + SILENT_AFTER_S)
        gone = expired | surplus
        self._known = {name: rank for name, rank in known.items() if name not in gone}
        self._live = [rank.report for rank in self._known.values() if rank.state == LIVE]
        self._delete(gone, listed)
        return self._findings(now)

    def _look_at(self, name: str, now: float) -> _File | None:
        file = self._files.get(name)
        try:
            status = os.stat(f"{self._folder.engines}/{name}")  # noqa: PTH116
        except FileNotFoundError:
            return file if name in self._known else None
        except OSError:  # reading it will say why
            return file or _File((), now, now)
        version = (status.st_ino, status.st_size, status.st_ctime_ns)
        if file is None:
            # Should the wall clock mislead, a rank that lives is heard again within a second.
            return _File(version, now, now - abs(time.time() - status.st_mtime))
        if version != file.version:
            file.version, file.has_changed, file.is_read = version, True, False
        return file

    def _worth_reading(self, now: float, listed: Collection[str]) -> list[str]:
        """Of those with no sign of life, the newest, and those that shut down last of all.

        The dead take no place from a new engine.
        """
        names, fresh, stale = [], list[str](), list[str]()
        for name, file in giving_way(self._files.items(), 500):
            if file.has_changed or file.was_tried:
                names.append(name)
            if not file.has_changed:
                (fresh if now - file.written < SILENT_AFTER_S else stale).append(name)
        for group in (fresh, stale):
            untried = [name for name in group if not self._files[name].was_tried]
            room = MAX_DEAD_RANKS - len(group) + len(untried)
            order = ((_shutdown_name(n) in listed, -self._files[n].written, n) for n in untried)
            names += [name for *_, name in heapq.nsmallest(room, order)]  # a sort stops all threads
        return [name for name in names if not self._files[name].is_read]

    def _read(self, name: str, now: float) -> None:
        file = self._files[name]
        try:
            report = hook_files.read(self._folder.engines / name, EngineReport)
        except FileNotFoundError:
            return
        except (OSError, FormatError) as error:
            # What the system refused is tried again.
            file.error, file.is_read = error, isinstance(error, FormatError)
            return
        if file.has_changed and report != file.report:
            file.noticed = file.written = now
        file.report, file.error, file.is_read = report, None, True

    def _status(
        self, name: str, report: EngineReport, word: Shutdown | None, now: float
    ) -> RankStatus:
        file, before = self._files[name], self._known.get(name)
        # A run that began on a clock that was set back looks older than the last shutdown.
        if before and before.state == STOPPED and report.started != before.report.started:
            file.spent = word
        state = LIVE if now - file.written < SILENT_AFTER_S else SILENT
        if word and word != file.spent and word.time >= report.started:
            state = STOPPED
        return RankStatus(report, state, file.written)

    def _surplus(self, known: dict[str, RankStatus]) -> list[str]:
        """Those never read, and the dead beyond the limit. Each model's newest goes last."""
        dead = [name for name, rank in known.items() if rank.state != LIVE]
        dead.sort(key=lambda name: known[name].last_heard)
        newest = {known[name].report.facts.model: name for name in dead}
        dead.sort(
            key=lambda name: (
                known[name].state == SILENT,
                newest[known[name].report.facts.model] == name,
            )
        )
        unread = [name for name, file in self._files.items() if not file.was_tried]
        return dead[:-MAX_DEAD_RANKS] + unread

    def _unheard_s(self, name: str, now: float) -> float:
        """For how long the agent has listened in vain. A file's own date raises no alarm."""
        return now - max(self._files[name].noticed, self._last_gagged)

    def _is_overdue(self, name: str, now: float) -> bool:
        return self._unheard_s(name, now) >= SILENT_AFTER_S

    def _delete(self, names: Collection[str], listed: Collection[str]) -> None:
        if not names:
            return
        for name in names:
            del self._files[name]
        words = set(map(_shutdown_name, names)) - set(map(_shutdown_name, self._files))
        for name in giving_way([*names, *(word for word in words if word in listed)], 20):
            with contextlib.suppress(OSError):
                (self._folder.engines / name).unlink()

    def _findings(self, now: float) -> list[Finding]:
        findings, folder = [], self._folder.engines
        for name, file in self._files.items():
            if error := file.error:
                findings.append(
                    blind_finding(f"{folder}/{name} {error}", f"cannot read {name}: {error}")
                )
        for name, rank in self._known.items():
            if rank.state == SILENT and self._is_overdue(name, now):
                identity = f"{folder}/{name} {rank.report.started} {rank.report.sequence}"
                detail = "the engine went silent without shutting down"
                findings.append(blind_finding(identity, detail, rank.report))
        if now < self._overflow[1]:
            findings.append(blind_finding(self._overflow[0], TOO_MANY_DEAD))
        return findings


def _shutdown_name(report_name: str) -> str:
    return f"{report_name.rsplit('.', 2)[0]}.stopped"
