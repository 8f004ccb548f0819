"""The agent's own `blind` findings."""

import socket

from kvwatch.agent.model.node import id_of
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.reports import EngineReport

UNKNOWN_MODEL = "unknown"


def blind_finding(identity: str, detail: str, report: EngineReport | None = None) -> Finding:
    facts = report.facts if report else None
    return Finding(
        id=id_of(identity),
        kind=Kind.BLIND,
        detail=detail,
        model=facts.model if facts else UNKNOWN_MODEL,
        node=facts.node if facts else socket.gethostname(),
        engine=facts.engine if facts else None,
        role=facts.role if facts else None,
        rank=facts.rank if facts else None,
    )
