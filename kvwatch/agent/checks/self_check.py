"""Notices that kvwatch is blind: by a freeze, a clock, its folder, or a check that skips."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.node import blind_finding, new_id
from kvwatch.core.findings import Finding
from kvwatch.core.messages import log, printable
from kvwatch.core.reports import (
    CLOCK_JUMP_S,
    LAYOUT_DIFFERS,
    OLDER_PEER,
    PASSED,
    UNSEALED,
    EngineReport,
)
from kvwatch.core.stamp import NoStamp, Unhashed
from kvwatch.engines import protection
from kvwatch.support.coverage import UNSUPPORTED_STORAGE

# These texts never vary.
FROZEN = "the agent was frozen, and acted on no finding meanwhile"
CLOCK_JUMPED = "the agent's clock jumped, so times from before and after it do not compare"
FOLDER_FAILS = "the agent's folder is full or cannot be written"
# A clock that two time services fight over is reported this often in so long, and no more.
MOST_REPORTS, MOST_REPORTS_IN_S = 10, 600.0
# A disk that hovers around full is one fault.
_SAME_FAULT_WITHIN_S = 45.0
PATIENCE_S = 120.0
# These leave a model partly watched, and wake nobody: what an engine's settings or pool rule
# out, and kinds of request that any client can send.
_EXPECTED = {
    *(reason.name.lower() for reason in Unhashed if reason is not Unhashed.HOOK_ERROR),
    *("unknown_state", "beam_search", "streaming_session", "not_zeroed", "no_canary_key"),
    *(UNSEALED, UNSUPPORTED_STORAGE, OLDER_PEER),
}


class SelfCheck:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._noticed: collections.deque[Finding] = collections.deque(maxlen=2 * MOST_REPORTS)
        self._reported: dict[str, list[float]] = {}
        self._folder_fault = ("", float("-inf"))

    def beat(self, frozen_after_s: float) -> None:
        """For a thread that waits for nothing else, so that a slow disk is no freeze."""
        gap_s, jump_s = self._clocks.beat()
        if gap_s >= frozen_after_s:
            self._notice(FROZEN, "frozen_s", gap_s)
        if abs(jump_s) >= CLOCK_JUMP_S:
            self._notice(CLOCK_JUMPED, "forward_s" if jump_s > 0 else "back_s", abs(jump_s))

    def take(self) -> list[Finding]:
        """What the beats have noticed since the last call."""
        found = [self._noticed.popleft() for _ in range(len(self._noticed))]
        for finding in found:
            log.warning("Blind: %s %s", finding.detail, finding.counts)
        return found

    def of_the_folder(self, problem: str | None) -> list[Finding]:
        """The finding's id repeats for as long as the problem lasts."""
        if problem is None:
            return []
        now, (identity, last_seen) = self._clocks.awake(), self._folder_fault
        identity = identity if now - last_seen < _SAME_FAULT_WITHIN_S else new_id()
        self._folder_fault = (identity, now)
        return [blind_finding(identity, FOLDER_FAILS)]

    def _notice(self, detail: str, count: str, seconds: float) -> None:
        now = self._clocks.steady()
        recent = [at for at in self._reported.get(detail, ()) if now - at < MOST_REPORTS_IN_S]
        if len(recent) < MOST_REPORTS:
            self._reported[detail] = [*recent, now]
            found = blind_finding(new_id(), detail)
            self._noticed.append(
                dataclasses.replace(found, time=self._clocks.wall(), counts={count: round(seconds)})
            )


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
                # Older hooks have only this word for a peer that has been upgraded.
                is_upgrade = reason == LAYOUT_DIFFERS and report.recent is None
                if reason in _EXPECTED or is_rollout or is_upgrade:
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
