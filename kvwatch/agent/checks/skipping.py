"""Reports `blind` for a check that can run, and goes on leaving its requests out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from kvwatch.agent.model.blind import blind_finding
from kvwatch.core.findings import Finding
from kvwatch.core.reports import PASSED, EngineReport
from kvwatch.core.stamp import NoStamp, Unhashed
from kvwatch.core.text import printable
from kvwatch.engines import protection

PATIENCE_S = 120.0
# These leave a model partly watched, and wake nobody: what an engine's settings or pool rule
# out, and kinds of request that any client can send.
_EXPECTED = {
    *(reason.name.lower() for reason in Unhashed if reason is not Unhashed.HOOK_ERROR),
    *("unknown_state", "beam_search", "streaming_session", "not_zeroed", "no_canary_key"),
}


@dataclass
class _Spell:
    """A time of skipping, of one check on one rank."""

    began: float
    skipped: int = 0
    last_skip: float = 0.0
    # How many requests it had verified by its last skip.
    verified: int = 0

    def lasts(self, outcomes: Mapping[str, int], now: float) -> bool:
        """A burst that has ended takes long to leave a quiet engine's latest requests."""
        skipped, verified = sum(protection.skipped(outcomes).values()), outcomes.get(PASSED, 0)
        if skipped != self.skipped:
            self.skipped, self.last_skip, self.verified = skipped, now, verified
        is_recovering = verified > self.verified
        return (self.last_skip if is_recovering else now) - self.began >= PATIENCE_S


class SkippingChecks:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._spells: dict[tuple[str, int, str], _Spell] = {}

    def step(self, reports: Iterable[EngineReport]) -> list[Finding]:
        """The findings' ids repeat for as long as their cause lasts."""
        now, spells = self._clock(), {}
        findings: dict[tuple[str, str], Finding] = {}
        for report in reports:
            facts = report.facts
            for check, reason in protection.skipping(report).items():
                # A rollout brings the hooks to one node after another, in observe mode.
                is_rollout = reason == NoStamp.ABSENT.value and not report.mode.blocks
                if reason in _EXPECTED or is_rollout:
                    continue
                key = (facts.engine, facts.rank, check)
                spells[key] = self._spells.get(key) or _Spell(now)
                if spells[key].lasts(report.counters.checks[check], now):
                    identity = f"{facts.engine} {report.started} {check} {reason}"
                    detail = printable(f"the {check} check skips its requests: {reason}")
                    findings.setdefault(
                        (facts.engine, check), blind_finding(identity, detail, report)
                    )
        self._spells = spells
        return list(findings.values())
