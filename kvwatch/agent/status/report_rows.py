"""The long lists of an incident's report, kept in a scratch database so that memory is bounded."""

import contextlib
import json
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvwatch.agent.fleet.base import Message
from kvwatch.agent.process.urgency import giving_way
from kvwatch.agent.status import report_reads

# It is never committed, so a report that fits the cache needs no room on the disk.
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -16000;
BEGIN;
CREATE TABLE findings (time REAL, record TEXT);
CREATE INDEX findings_in_order ON findings (time);
"""


class Rows:
    """Findings may come in any order. Each list is read in order of time."""

    def __init__(self, scratch: Path, most_findings: int, canary_key: bytes | None) -> None:
        self.count = 0
        # Of each node's findings, the first of each kind.
        self.firsts: dict[tuple[str, str], Message] = {}
        self._most = most_findings
        try:
            # Deleted while it is open, so that not even a crash leaves it behind.
            with tempfile.NamedTemporaryFile(dir=scratch, prefix=".report-") as file:
                self._db = _open(file.name)
        except (OSError, sqlite3.Error):
            self._db = _open(":memory:")
        self.reads = report_reads.Reads(self._db, canary_key)

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._db.close()

    def add(self, findings: Sequence[Message]) -> None:
        for found in giving_way(findings, 10):
            self.reads.add(found)
        findings = list(map(_without_victims, findings))
        for found in findings:
            first = self.firsts.setdefault((found["agent"], found["kind"]), found)
            if found["time"] <= first["time"]:
                self.firsts[found["agent"], found["kind"]] = found
        self._keep_the_earliest(findings)

    def findings(self) -> Iterator[Message]:
        for (record,) in self._db.execute("SELECT record FROM findings ORDER BY time"):
            yield json.loads(record)

    def _keep_the_earliest(self, findings: Sequence[Message]) -> None:
        surplus = min(self.count, self._most) + len(findings) - self._most
        self.count += len(findings)
        if not self._most:
            return
        self._db.executemany(
            "INSERT INTO findings VALUES (?, ?)", ((f["time"], json.dumps(f)) for f in findings)
        )
        self._db.execute(
            "DELETE FROM findings WHERE rowid IN"
            " (SELECT rowid FROM findings ORDER BY time DESC LIMIT ?)",
            (max(0, surplus),),
        )


def _without_victims(found: Message) -> Message:
    """The report lists them once, apart from its findings."""
    exposure = found.get("exposure")
    return found | {"exposure": exposure | {"victims": []}} if exposure else found


def _open(name: str) -> sqlite3.Connection:
    # An answer is sent piece by piece, from whichever thread is free.
    db = sqlite3.connect(name, check_same_thread=False, isolation_level=None)
    db.executescript(_SCHEMA + report_reads.SCHEMA)
    return db
