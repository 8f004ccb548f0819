"""Who this agent is among its fleet, and the ids and `blind` findings that it makes."""

import hashlib
import socket
import uuid
from dataclasses import dataclass
from typing import Any

from kvwatch.core.findings import Finding, Kind
from kvwatch.core.folder import Folder, write_atomically
from kvwatch.core.reports import EngineReport

UNKNOWN_MODEL = "unknown"


@dataclass(frozen=True)
class Node:
    # It belongs to the folder, as the latch does, and so outlives a change of host name.
    id: str
    name: str

    @classmethod
    def of(cls, folder: Folder, name: str | None) -> "Node":
        path = folder.private / "node-id"
        if not (path.exists() and path.read_bytes().isalnum()):
            write_atomically(path, new_id().encode(), durable=True)
        return cls(path.read_text(), name or socket.gethostname())


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def id_of(problem: str) -> str:
    """A finding's id, so that one problem is stored once however often it is seen."""
    return hashlib.sha256(problem.encode(errors="replace")).hexdigest()[:32]


def blind_finding(
    identity: str, detail: str, report: EngineReport | None = None, model: str = UNKNOWN_MODEL
) -> Finding:
    source: dict[str, Any] = {"model": model, "node": socket.gethostname()}
    if report:
        source = {name: getattr(report.facts, name) for name in (*source, "engine", "role", "rank")}
    return Finding(id=id_of(identity), kind=Kind.BLIND, detail=detail, **source)
