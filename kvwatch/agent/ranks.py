"""Tracks the engine ranks that report through the shared folder, and notices their silence."""

import hashlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvwatch.core.errors import FormatError
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.folder import Folder
from kvwatch.core.reports import SILENT_AFTER_S, EngineReport
from kvwatch.survey import inbox

LIVE, SILENT, STOPPED = "live", "silent", "stopped"
_FORGET_AFTER_S = {SILENT: 3600.0, STOPPED: 60.0}
UNKNOWN_MODEL = "unknown"


@dataclass(frozen=True)
class RankStatus:
    report: EngineReport
    state: str
    # On the agent's monotonic clock, so a jump of either host's time is no silence.
    last_heard: float


def blindness(identity: str, detail: str, report: EngineReport | None = None) -> Finding:
    """The id follows from `identity`, so one problem is stored once however often it is seen."""
    facts = report.facts if report else None
    return Finding(
        id=hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32],
        kind=Kind.BLIND,
        detail=detail,
        model=facts.model if facts else UNKNOWN_MODEL,
        node=facts.node if facts else socket.gethostname(),
        engine=facts.engine if facts else None,
        role=facts.role if facts else None,
        rank=facts.rank if facts else None,
    )


class Ranks:
    def __init__(self, folder: Folder, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder = folder
        self._clock = clock
        self._known: dict[Path, RankStatus] = {}
        # Each file as it was when it was last read. Reading them is most of an idle agent's work.
        self._versions: dict[Path, tuple[int, ...]] = {}

    def all(self) -> list[RankStatus]:
        return list(self._known.values())

    def live(self) -> list[EngineReport]:
        return [rank.report for rank in self.all() if rank.state == LIVE]

    def refresh(self) -> list[Finding]:
        now, findings = self._clock(), []
        known, listed = {}, inbox.names_in(self._folder.engines)
        paths = {path.name: path for path in self._known}
        has_shutdowns = any(name.endswith(".stopped") for name in listed)
        # A rank whose file was deleted is still expected to speak.
        for name in sorted({*(name for name in listed if name.endswith(".json")), *paths}):
            path = paths.get(name) or self._folder.engines / name
            before = self._known.get(path)
            report = before.report if before else None
            try:
                file = path.stat()
                version = (file.st_ino, file.st_size, file.st_ctime_ns)
                if report is None or version != self._versions.get(path):
                    report = inbox.read(path, EngineReport)
                    self._versions[path] = version
            except FileNotFoundError:
                pass
            except (OSError, FormatError) as error:
                findings.append(blindness(f"{path} {error}", f"cannot read {path.name}: {error}"))
            if report is None:
                continue
            heard = before.last_heard if before and before.report == report else now
            state = LIVE if now - heard < SILENT_AFTER_S else SILENT
            if has_shutdowns and inbox.was_stopped(self._folder, report):
                state = STOPPED
            if state == SILENT:
                detail = "the engine went silent without shutting down"
                identity = f"{path} {report.started} {report.sequence}"
                findings.append(blindness(identity, detail, report))
            if now - heard > _FORGET_AFTER_S.get(state, float("inf")):
                path.unlink(missing_ok=True)
                self._versions.pop(path, None)
            else:
                known[path] = RankStatus(report, state, heard)
        for engine in self._engines(self._known) - self._engines(known):
            self._folder.shutdown(engine).unlink(missing_ok=True)
        self._known = known
        return findings

    @staticmethod
    def _engines(ranks: dict[Path, RankStatus]) -> set[str]:
        return {status.report.facts.engine for status in ranks.values()}
