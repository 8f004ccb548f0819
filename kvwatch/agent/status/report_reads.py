"""Who read whose pages, added up from an incident's findings in the report's scratch database.

Clients choose their ids, so a request is known by its id and its tenant. '' stands for none.
"""

import collections
import itertools
import sqlite3
from collections.abc import Iterator

from kvwatch.agent.fleet.base import Message
from kvwatch.agent.status import victims
from kvwatch.core import probe_tokens
from kvwatch.core.findings import CROSS_REQUEST, FAULTS, Kind

SCHEMA = """
CREATE TABLE readers (
    request TEXT, tenant TEXT, time REAL, node TEXT, kind TEXT, served INTEGER, probe INTEGER,
    unnamed INTEGER, partial INTEGER, unknown INTEGER, PRIMARY KEY (request, tenant)
);
CREATE INDEX readers_in_order ON readers (time);
CREATE TABLE victims (
    id INTEGER PRIMARY KEY, request TEXT, tenant TEXT, probe INTEGER, time REAL,
    UNIQUE (request, tenant, probe)
);
CREATE INDEX victims_in_order ON victims (time, request);
CREATE TABLE reads (
    victim INTEGER, reader TEXT, tenant TEXT, time REAL, tokens INTEGER,
    PRIMARY KEY (victim, reader, tenant)
) WITHOUT ROWID;
"""
_LEAKS = {kind.value for kind in CROSS_REQUEST}
_FAULTS = {kind.value for kind in FAULTS}
# Such a request, if it was served, may have read what its pages held before.
_BAD_HANDOFFS = {Kind.CHECKSUM_MISMATCH.value, Kind.MISPAIRED_REQUEST.value}
# A whole exposure excuses no other finding of its reader, which may be of other pages.
_SAME_READER = """ ON CONFLICT (request, tenant) DO UPDATE SET
    node = CASE WHEN excluded.time <= time THEN excluded.node ELSE node END,
    kind = CASE WHEN excluded.time <= time THEN excluded.kind ELSE kind END,
    time = min(time, excluded.time), served = served OR excluded.served,
    probe = probe AND excluded.probe, unnamed = max(unnamed, excluded.unnamed),
    partial = partial OR excluded.partial, unknown = unknown OR excluded.unknown"""
# Each rank reports the same read.
_SAME_READ = """ ON CONFLICT (victim, reader, tenant) DO UPDATE SET time = min(time, excluded.time),
    tokens = coalesce(max(tokens, excluded.tokens), tokens, excluded.tokens)"""
_SETTLE = (
    # An engine that knows no tenants may report a reader too, at about the same time.
    "CREATE TABLE named (id TEXT PRIMARY KEY, name TEXT)",
    "INSERT INTO named SELECT request, max(tenant) FROM readers WHERE request != ''"
    " GROUP BY request HAVING count(*) = 2 AND min(tenant) = '' AND max(time) - min(time) < 60",
    "INSERT INTO readers SELECT id, name, time, node, kind, served, probe, unnamed, partial,"
    " unknown FROM named JOIN readers ON request = id WHERE tenant = ''" + _SAME_READER,
    "INSERT INTO reads SELECT victim, id, name, time, tokens FROM reads JOIN named ON reader = id"
    " WHERE tenant = ''" + _SAME_READ,
    "DELETE FROM readers WHERE tenant = '' AND request IN (SELECT id FROM named)",
    "DELETE FROM reads WHERE tenant = '' AND reader IN (SELECT id FROM named)",
    # A bare `previous_owner` adds nothing where another finding has counted that read.
    "DELETE FROM reads WHERE tokens IS NULL AND EXISTS (SELECT 1 FROM victims bare"
    " CROSS JOIN victims other USING (request, probe) CROSS JOIN reads counted"
    " WHERE bare.id = reads.victim AND counted.victim = other.id AND counted.tokens IS NOT NULL"
    " AND counted.reader = reads.reader AND counted.tenant = reads.tenant)",
)


class Reads:
    """`add` every finding, in any order, and `settle` before anything is listed."""

    def __init__(self, db: sqlite3.Connection, canary_key: bytes | None) -> None:
        self._db = db
        self._key = canary_key
        self._counts = collections.Counter[str]()
        self._has_a_leak = False

    def add(self, found: Message) -> None:
        kind, exposure = found["kind"], found.get("exposure")
        self._counts["blind"] += kind == Kind.BLIND.value
        if not (kind in _FAULTS or exposure or (kind in _BAD_HANDOFFS and not found["blocked"])):
            return
        self._has_a_leak = True
        reader, tenant, time = found["request_id"] or "", found.get("tenant") or "", found["time"]
        if kind == Kind.CANARY_LEAK.value and not reader:
            self._counts["canary"] += 1
            return
        # Retention keeps only some findings of the other kinds.
        is_partial = bool(exposure and (_is_partial(exposure) or kind not in _LEAKS))
        self._db.execute(
            "INSERT INTO readers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)" + _SAME_READER,
            (
                *(reader, tenant, time, found["agent"], kind, not found["blocked"]),
                self._is_probe(reader, found["model"], time),
                *(exposure["unnamed_tokens"] if exposure else 0, is_partial, not exposure),
            ),
        )
        owners = self._owners(found)
        self._db.executemany(
            "INSERT INTO victims VALUES (NULL, ?, ?, ?, ?) ON CONFLICT (request, tenant, probe)"
            " DO UPDATE SET time = min(time, excluded.time)",
            ((*owner, time) for owner in owners),
        )
        self._db.executemany(
            "INSERT INTO reads SELECT id, ?, ?, ?, ? FROM victims"
            " WHERE request = ? AND tenant = ? AND probe = ?" + _SAME_READ,
            ((reader, tenant, time, tokens, *owner) for owner, tokens in owners.items()),
        )

    def settle(self) -> dict[str, int]:
        """Returns a count for each of the `victims.GAPS` that findings can show."""
        for statement in _SETTLE:
            self._db.execute(statement)
        totals = self._db.execute(
            "SELECT total(unnamed), total(partial), total(unknown) FROM readers"
        ).fetchone()
        names = ("unnamed_tokens", "partial", "no_exposure")
        counts = dict(zip(names, map(int, totals), strict=True))
        return {**counts, **self._counts, "no_leak_finding": int(not self._has_a_leak)}

    def readers(self) -> Iterator[Message]:
        rows = self._db.execute("SELECT * FROM readers WHERE request != '' ORDER BY time")
        for request, tenant, time, node, kind, served, probe, unnamed, *doubts in rows:
            yield _request(request, tenant, probe) | {
                "time": time,
                "node": node,
                "kind": kind,
                "served": bool(served),
                "unnamed_tokens": unnamed,
                "victims_complete": not (unnamed or any(doubts)),
            }

    def victims(self) -> Iterator[Message]:
        rows = self._db.execute(
            "SELECT v.request, v.tenant, v.probe, reads.time, reader, r.tenant, r.probe, served,"
            " tokens FROM victims v CROSS JOIN reads ON victim = id"
            " CROSS JOIN readers r ON r.request = reader AND r.tenant = reads.tenant"
            " ORDER BY v.time, v.request, v.id"
        )
        for victim, group in itertools.groupby(rows, lambda row: row[:3]):
            reads = [
                _request(*reader) | {"time": time, "served": bool(served), "tokens": tokens}
                for time, *reader, served, tokens in sorted(row[3:] for row in group)
            ]
            counted = [read["tokens"] for read in reads if read["tokens"] is not None]
            yield _request(*victim) | {
                "tokens": sum(counted) if counted else None,
                "outcome": victims.outcome(reads),
                "reads": reads,
            }

    def exposed(self) -> Iterator[Message]:
        """The victims, as earlier releases list them."""
        for victim in self.victims():
            yield {
                "request_id": victim["request_id"],
                "read_by": [read["request_id"] for read in victim["reads"] if read["request_id"]],
                "served": victim["outcome"] != victims.BLOCKED,
            }

    def _owners(self, found: Message) -> dict[tuple[str, str, bool], int | None]:
        """Id, tenant and whether it is a probe -> its tokens, where they were counted."""
        owners: dict[tuple[str, str, bool], int | None] = {}
        for victim in (found.get("exposure") or {}).get("victims", ()):
            name = victim["request_id"]
            owner = (name, victim["tenant"] or "", self._is_probe(name, found["model"]))
            owners[owner] = (owners.get(owner) or 0) + victim["tokens"]
        if (last := found["previous_owner"]) and all(owner[0] != last for owner in owners):
            # The tripwire's word for whichever probe planted the marker.
            is_marker = (found["kind"], last) == (Kind.CANARY_LEAK.value, "canary")
            owners[last, "", is_marker or self._is_probe(last, found["model"])] = None
        return owners

    def _is_probe(self, request_id: str, model: str, time: float = 0) -> bool:
        """Only the signature tells. A reader's must still hold, while pages outlast a victim's."""
        return probe_tokens.read(request_id, self._key, model, time) is not None


def _is_partial(exposure: Message) -> bool:
    return bool(exposure["is_partial"] or len(exposure["victims"]) < exposure["victim_count"])


def _request(request_id: str, tenant: str, probe: int) -> Message:
    return {"request_id": request_id or None, "tenant": tenant or None, "is_probe": bool(probe)}
