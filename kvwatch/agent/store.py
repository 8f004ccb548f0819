"""The agent's SQLite database: findings, incidents, the switch, and engines held back."""

import dataclasses
import json
import sqlite3
import threading
from pathlib import Path
from typing import Any

from kvwatch.agent.policy import Decision, problem_class
from kvwatch.core import records
from kvwatch.core.control import Control
from kvwatch.core.errors import FormatError
from kvwatch.core.findings import Finding

SCHEMA_VERSION = 1
# A problem that stays quiet this long, on a model that is serving, is over.
INCIDENT_QUIET_S = 600.0
_SCHEMA = f"""
BEGIN;
CREATE TABLE incidents (
    id INTEGER PRIMARY KEY, model TEXT NOT NULL, class TEXT NOT NULL, opened REAL NOT NULL,
    last_seen REAL NOT NULL, findings INTEGER NOT NULL, closed REAL
);
CREATE INDEX incidents_by_problem ON incidents (model, class);
CREATE TABLE findings (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
    model TEXT NOT NULL, incident INTEGER NOT NULL REFERENCES incidents, record TEXT NOT NULL
);
CREATE TABLE events (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, action TEXT NOT NULL, model TEXT,
    actor TEXT NOT NULL, reason TEXT NOT NULL, forced INTEGER NOT NULL
);
CREATE TABLE control (only INTEGER PRIMARY KEY CHECK (only = 1), record BLOB NOT NULL);
CREATE TABLE arrivals (
    engine TEXT PRIMARY KEY, instance TEXT NOT NULL, new_until REAL NOT NULL, held INTEGER NOT NULL
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


@dataclasses.dataclass(frozen=True)
class Event:
    """One use of the switch."""

    time: float
    action: str
    model: str | None
    actor: str
    reason: str
    forced: bool = False


@dataclasses.dataclass(frozen=True)
class Arrival:
    """How one run of a local engine stands with the load balancer's check."""

    instance: str
    new_until: float
    held: bool


class Store:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version not in (0, SCHEMA_VERSION):
                raise FormatError(
                    f"{path} has schema {version}, and this release reads {SCHEMA_VERSION}"
                )
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if version == 0:
                self._db.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise FormatError(f"cannot open {path}: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def has(self, finding_id: str) -> bool:
        return bool(self._query("SELECT 1 FROM findings WHERE id = ?", finding_id))

    def add(self, finding: Finding, decision: Decision, *, disabled: bool) -> bool:
        """Store a finding in its incident. Returns whether that incident is new."""
        problem = (finding.model, problem_class(finding.kind))
        record = dataclasses.asdict(finding) | dataclasses.asdict(decision)
        with self._lock, self._db:
            last = self._db.execute(
                "SELECT id, last_seen FROM incidents"
                " WHERE model = ? AND class = ? AND closed IS NULL",
                problem,
            ).fetchone()
            ongoing = last and (disabled or finding.time - last["last_seen"] <= INCIDENT_QUIET_S)
            if ongoing:
                incident = last["id"]
                self._db.execute(
                    "UPDATE incidents SET last_seen = max(last_seen, ?), findings = findings + 1"
                    " WHERE id = ?",
                    (finding.time, incident),
                )
            else:
                if last:
                    self._db.execute(
                        "UPDATE incidents SET closed = last_seen WHERE id = ?", (last["id"],)
                    )
                incident = self._db.execute(
                    "INSERT INTO incidents (model, class, opened, last_seen, findings)"
                    " VALUES (?, ?, ?, ?, 1)",
                    (*problem, finding.time, finding.time),
                ).lastrowid
            self._db.execute(
                "INSERT INTO findings (id, kind, model, incident, record) VALUES (?, ?, ?, ?, ?)",
                (finding.id, finding.kind.value, finding.model, incident, json.dumps(record)),
            )
        return not ongoing

    def findings(
        self, limit: int, before: int | None, kind: str | None, model: str | None
    ) -> list[dict[str, Any]]:
        """Newest first."""
        rows = self._query(
            "SELECT sequence, incident, record FROM findings WHERE sequence < ?"
            " AND kind = coalesce(?, kind) AND model = coalesce(?, model)"
            " ORDER BY sequence DESC LIMIT ?",
            *(before or 2**63 - 1, kind, model, limit),
        )
        return [json.loads(row.pop("record")) | row for row in rows]

    def finding_counts(self) -> dict[str, int]:
        rows = self._query("SELECT kind, count(*) AS findings FROM findings GROUP BY kind")
        return {row["kind"]: row["findings"] for row in rows}

    def incidents(self, limit: int) -> list[dict[str, Any]]:
        return self._query("SELECT * FROM incidents ORDER BY id DESC LIMIT ?", limit)

    def control(self) -> Control | None:
        rows = self._query("SELECT record FROM control")
        return Control.decode(rows[0]["record"]) if rows else None

    def save_control(self, control: Control, event: Event | None) -> None:
        with self._lock, self._db:
            self._db.execute("REPLACE INTO control VALUES (1, ?)", (records.encode(control),))
            if event is None:
                return
            self._db.execute(
                "INSERT INTO events (time, action, model, actor, reason, forced)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                dataclasses.astuple(event),
            )
            if event.action == "enable":
                self._db.execute(
                    "UPDATE incidents SET closed = ? WHERE model = ? AND closed IS NULL",
                    (event.time, event.model),
                )

    def events(self, limit: int) -> list[dict[str, Any]]:
        rows = self._query("SELECT * FROM events ORDER BY id DESC LIMIT ?", limit)
        return [row | {"forced": bool(row["forced"])} for row in rows]

    def switched_models(self) -> set[str]:
        rows = self._query("SELECT DISTINCT model FROM events WHERE model IS NOT NULL")
        return {row["model"] for row in rows}

    def last_enabled(self, model: str) -> float:
        sql = "SELECT max(time) AS time FROM events WHERE action = 'enable' AND model = ?"
        return float(self._query(sql, model)[0]["time"] or 0)

    def arrivals(self) -> dict[str, Arrival]:
        return {
            row["engine"]: Arrival(row["instance"], row["new_until"], bool(row["held"]))
            for row in self._query("SELECT * FROM arrivals")
        }

    def save_arrivals(self, arrivals: dict[str, Arrival]) -> None:
        rows = [(engine, *dataclasses.astuple(arrival)) for engine, arrival in arrivals.items()]
        with self._lock, self._db:
            self._db.executemany("REPLACE INTO arrivals VALUES (?, ?, ?, ?)", rows)

    def _query(self, sql: str, *parameters: object) -> list[dict[str, Any]]:
        with self._lock:
            return [dict(row) for row in self._db.execute(sql, parameters)]
