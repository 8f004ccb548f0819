"""Something would notice corrupt KV, and is seen to be checking requests."""

from collections.abc import Iterator

from kvwatch.core.reports import FAILED, PASSED, Check, Handoff, Total
from kvwatch.engines import protection
from kvwatch.engines.model import PREFILL, UNIFIED, Engine
from kvwatch.engines.protection import Level
from kvwatch.preflight.results import Deployment, Result, Status, Subject

CHECK = "corruption_detection"
_INSTALL = "install the hooks on every node: pip install --no-deps kvwatch's wheel, and restart"
_SEE_COVERAGE = "see docs/coverage.md"
_FIXES = {
    "checksum_off": "unset KVWATCH_CHECKSUM",
    "ledger_off": "unset KVWATCH_LEDGER",
    "peer_without_hooks": _INSTALL,
}
_SEND_TRAFFIC = "send it a request, and check again"


def run(deployment: Deployment) -> Iterator[Result]:
    for engine in deployment.engines:
        subject = Subject(CHECK, [engine])
        if engine.reports:
            yield _judge_hooks(subject, engine)
        else:
            yield _judge_engine(subject, engine, deployment.peers(engine))


def _judge_hooks(subject: Subject, engine: Engine) -> Result:
    cover, values = protection.of_engine(engine), _counts(engine)
    level = protection.gravest(cover.values()).level
    gravest = {fault: found for fault, found in cover.items() if found.level is level}
    causes = "; ".join(dict.fromkeys(found.why for found in gravest.values()))
    if level is Level.UNSEEN:
        fix = next((fix for reason, fix in _FIXES.items() if reason in causes), _SEE_COVERAGE)
        return subject.result(
            Status.WARN,
            f"partly watched, with {', '.join(fault.value for fault in gravest)} unseen: {causes}",
            fix,
            **values,
            coverage=protection.coverage(engine.reports),
        )
    if level is Level.UNPROVEN:
        return subject.result(Status.UNKNOWN, causes, _SEND_TRAFFIC, **values)
    detail = "every check is verifying its requests"
    if level is Level.REPORTED:
        detail += f", but faults are only reported: {causes}"
    return subject.result(Status.PASS, detail, **values)


def _counts(engine: Engine) -> dict[str, int]:
    """Since it started."""
    leaders = [report.counters for report in engine.reports if report.facts.leader]

    def total(name: Total) -> int:
        return sum(counters.totals.get(name.value, 0) for counters in leaders)

    def handoffs(*results: Handoff) -> int:
        return sum(c.handoffs.get(result.value, 0) for c in leaders for result in results)

    if engine.role == UNIFIED:
        outcomes = [counters.checks.get(Check.OWNERSHIP.value, {}) for counters in leaders]
        return {"checked": sum(o.get(PASSED, 0) + o.get(FAILED, 0) for o in outcomes)}
    if engine.role == PREFILL:
        return {"stamped": total(Total.STAMPED_HANDOFFS)}
    return {
        "checked": handoffs(Handoff.VERIFIED, Handoff.FAILED),
        "skipped": handoffs(Handoff.UNVERIFIED, Handoff.LENGTH_ONLY),
        "mid_transfer_aborts": total(Total.MID_TRANSFER_ABORTS),
    }


def _judge_engine(subject: Subject, engine: Engine, peers: list[Engine]) -> Result:
    setup = engine.setup
    values = {"engine_checksum": setup.engine_checksum, "engine_canary": setup.engine_canary}
    if engine.canary_tokens:
        detail = f"SGLang's --kv-canary has logged {engine.canary_tokens} protected tokens"
        return subject.result(Status.PASS, detail, **values)
    if setup.engine_checksum and (
        engine.checksum_skipped or any(peer.setup.engine_checksum is False for peer in peers)
    ):
        return subject.result(
            Status.WARN,
            "SGLang's checksum is on, but is skipped for a peer that lacks it or differs in layout",
            "set --disaggregation-enable-kv-checksum on both roles, with the same parallelism",
            **values,
        )
    if setup.engine_checksum:
        detail = "SGLang's checksum is on, but it gives no sign of having verified a request"
        return subject.result(Status.UNKNOWN, detail, _INSTALL, **values)
    if setup.engine_canary:
        detail = "SGLang's --kv-canary is on, but no line of its statistics was seen"
        return subject.result(Status.UNKNOWN, detail, "check its log after traffic", **values)
    if engine.from_log:
        detail = "a log does not show whether the hooks are checking requests"
        return subject.result(Status.UNKNOWN, detail, "give the engine's address", **values)
    return subject.result(Status.WARN, "nothing checks this node's KV", _INSTALL, **values)
