"""Something would notice corrupt KV, and is seen to be checking requests."""

from collections.abc import Iterator

from kvwatch.core.reports import ACTIVE, FAILED, PASSED, Check, Handoff, Total
from kvwatch.preflight.results import Deployment, Result, Status, Subject
from kvwatch.survey.engines import PREFILL, UNIFIED, Engine

CHECK = "corruption_detection"
_INSTALL = "install the hooks on every node: pip install --no-deps kvwatch's wheel, and restart"
_SEE_COVERAGE = "see docs/support.md"
_SWITCHED_OFF = {"checksum_off": "unset KVWATCH_CHECKSUM", "ledger_off": "unset KVWATCH_LEDGER"}
_SEND_TRAFFIC = "send it a request, and check again"


def run(deployment: Deployment) -> Iterator[Result]:
    for engine in deployment.engines:
        subject = Subject(CHECK, [engine])
        if engine.reports:
            yield _judge_hooks(subject, engine)
        else:
            yield _judge_engine(subject, engine, deployment.peers(engine))


def _judge_hooks(subject: Subject, engine: Engine) -> Result:
    handoff = () if engine.role == UNIFIED else (Check.LENGTH, Check.CHECKSUM)
    for report in engine.reports:
        for check in (c.value for c in (*handoff, Check.OWNERSHIP, Check.SEALS)):
            if (state := report.coverage.get(check, "not_started")) != ACTIVE:
                return subject.result(
                    Status.WARN,
                    f"rank {report.facts.rank} cannot run the {check} check: {state}",
                    _SWITCHED_OFF.get(state, _SEE_COVERAGE),
                    coverage=report.coverage,
                )
    leaders = [report.counters for report in engine.reports if report.facts.leader]
    if engine.role == UNIFIED:
        outcomes = [c.checks.get(Check.OWNERSHIP.value, {}) for c in leaders]
        checked = sum(counts.get(outcome, 0) for counts in outcomes for outcome in (PASSED, FAILED))
        status, fix = (Status.PASS, "") if checked else (Status.UNKNOWN, _SEND_TRAFFIC)
        return subject.result(
            status, f"the hooks followed {checked} requests", fix, checked=checked
        )
    if engine.role == PREFILL:
        stamped = sum(c.totals.get(Total.STAMPED_HANDOFFS.value, 0) for c in leaders)
        if not stamped:
            detail = "the hooks are active, but have stamped no handoff yet"
            return subject.result(Status.UNKNOWN, detail, _SEND_TRAFFIC, stamped=0)
        return subject.result(Status.PASS, f"the hooks stamped {stamped} handoffs", stamped=stamped)

    def count(*results: Handoff) -> int:
        return sum(c.handoffs.get(result.value, 0) for c in leaders for result in results)

    checked = count(Handoff.VERIFIED, Handoff.FAILED)
    skipped = count(Handoff.UNVERIFIED, Handoff.LENGTH_ONLY)
    aborts = sum(c.totals.get(Total.MID_TRANSFER_ABORTS.value, 0) for c in leaders)
    values = {"checked": checked, "skipped": skipped, "mid_transfer_aborts": aborts}
    detail = f"the hooks have fully checked {checked} of {checked + skipped} handoffs"
    if skipped:
        seen = {outcome for c in leaders for counts in c.checks.values() for outcome in counts}
        reasons = sorted(seen - {PASSED, FAILED})
        fix = _INSTALL if "peer_without_hooks" in reasons else _SEE_COVERAGE
        return subject.result(Status.WARN, f"{detail} ({', '.join(reasons)})", fix, **values)
    if not checked:
        detail = "the hooks are active, but have seen no handoff yet"
        return subject.result(Status.UNKNOWN, detail, _SEND_TRAFFIC, **values)
    return subject.result(Status.PASS, detail, **values)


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
