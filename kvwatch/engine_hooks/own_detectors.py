"""Passes on what SGLang's own checksum and canary find, which it only logs."""

from typing import Any

from kvwatch.core.findings import Kind
from kvwatch.core.reports import FAILED, Check
from kvwatch.core.text import printable
from kvwatch.engine_hooks.arrivals import arrival_of
from kvwatch.engine_hooks.compat import targets
from kvwatch.engine_hooks.reporter import Reporter

_CANARY_REPEAT_S = 60.0


def checksum_failed(reporter: Reporter, req: Any, assumed_version: str | None) -> None:
    reporter.count_checks({Check.ENGINE_CHECKSUM: FAILED})
    arrival, known = arrival_of(req), getattr(req, "_kvwatch_violation", None)
    version = assumed_version or (reporter.facts.version if reporter.facts else "")
    if not targets.has_reliable_checksum(version) or known or (arrival and arrival.shared_room):
        return
    reporter.report(
        Kind.CHECKSUM_MISMATCH,
        "SGLang's own checksum of the handoff failed",
        request_id=printable(req.rid),
        prompt_key=reporter.prompt_key(arrival.crc if arrival else req.rid),
        blocked=True,
    )


def canary_failed(reporter: Reporter) -> None:
    """Its message holds token ids, and names no request."""
    reporter.count_checks({Check.ENGINE_CANARY: FAILED})
    if reporter.is_due(Check.ENGINE_CANARY.value, _CANARY_REPEAT_S):
        detail = "SGLang's --kv-canary found a slot that does not hold what was written to it"
        reporter.report(Kind.CHECKSUM_MISMATCH, detail, prompt_key=Check.ENGINE_CANARY.value)
