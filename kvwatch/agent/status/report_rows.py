"""The long lists of an incident's report, kept in a scratch database so that memory is bounded."""

import contextlib
import itertools
import json
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvwatch.agent.fleet.base import Message
from kvwatch.core.findings import CROSS_REQUEST

_LEAKS = {kind.value for kind in CROSS_REQUEST}
# It is never committed, so a report that fits the cache needs no room on the disk.
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -16000;
BEGIN;
CREATE TABLE findings (time REAL, record TEXT);
CREATE INDEX findings_in_order ON findings (time);
CREATE TABLE readers (request TEXT PRIMARY KEY, time REAL, node TEXT, kind TEXT, served INTEGER);
CREATE INDEX readers_in_order ON readers (time);
CREATE TABLE owners (request TEXT PRIMARY KEY, time REAL, served INTEGER);
CREATE INDEX owners_in_order ON owners (time, request);
CREATE TABLE reads (owner TEXT, reader TEXT, time REAL, PRIMARY KEY (owner, reader)) WITHOUT ROWID;
"""


class Rows:
    """Findings may come in any order. Each list is read in order of time."""

    def __init__(self, scratch: Path, most_findings: int) -> None:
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

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._db.close()

    def add(self, findings: Sequence[Message]) -> None:
        for found in findings:
            first = self.firsts.setdefault((found["agent"], found["kind"]), found)
            if found["time"] <= first["time"]:
                self.firsts[found["agent"], found["kind"]] = found
        self._keep_the_earliest(findings)
        leaks = [found for found in findings if found["kind"] in _LEAKS]
        self._db.executemany(
            "INSERT INTO readers VALUES (:request_id, :time, :agent, :kind, NOT :blocked)"
            " ON CONFLICT (request) DO UPDATE SET served = served OR excluded.served,"
            " node = CASE WHEN excluded.time <= time THEN excluded.node ELSE node END,"
            " kind = CASE WHEN excluded.time <= time THEN excluded.kind ELSE kind END,"
            " time = min(time, excluded.time)",
            (found for found in leaks if found["request_id"]),
        )
        exposing = [found for found in leaks if found["previous_owner"]]
        self._db.executemany(
            "INSERT INTO owners VALUES (:previous_owner, :time, NOT :blocked) ON CONFLICT (request)"
            " DO UPDATE SET served = served OR excluded.served, time = min(time, excluded.time)",
            exposing,
        )
        self._db.executemany(
            "INSERT INTO reads VALUES (:previous_owner, ifnull(:request_id, ''), :time)"
            " ON CONFLICT (owner, reader) DO UPDATE SET time = min(time, excluded.time)",
            exposing,
        )

    def findings(self) -> Iterator[Message]:
        for (record,) in self._db.execute("SELECT record FROM findings ORDER BY time"):
            yield json.loads(record)

    def readers(self) -> Iterator[Message]:
        names = ("request_id", "time", "node", "kind")
        for *values, served in self._db.execute("SELECT * FROM readers ORDER BY time"):
            yield dict(zip(names, values, strict=True)) | {"served": bool(served)}

    def exposed(self) -> Iterator[Message]:
        rows = self._db.execute(
            "SELECT request, served, reads.time, reader FROM owners CROSS JOIN reads"
            " ON owner = request ORDER BY owners.time, request"
        )
        for (request, served), reads in itertools.groupby(rows, lambda row: row[:2]):
            read_by = [reader for _, reader in sorted(row[2:] for row in reads) if reader]
            yield {"request_id": request, "read_by": read_by, "served": bool(served)}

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


def _open(name: str) -> sqlite3.Connection:
    # An answer is sent piece by piece, from whichever thread is free.
    db = sqlite3.connect(name, check_same_thread=False, isolation_level=None)
    db.executescript(_SCHEMA)
    return db
