"""The agent's own `blind` findings."""

import socket
from typing import Any

from kvwatch.agent.model.node import id_of
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.reports import EngineReport

UNKNOWN_MODEL = "unknown"


def blind_finding(
    identity: str, detail: str, report: EngineReport | None = None, model: str = UNKNOWN_MODEL
) -> Finding:
    source: dict[str, Any] = {"model": model, "node": socket.gethostname()}
    if report:
        source = {name: getattr(report.facts, name) for name in (*source, "engine", "role", "rank")}
    return Finding(id=id_of(identity), kind=Kind.BLIND, detail=detail, **source)
