"""Notices a freeze, a jump of the clock and a failing folder. Its texts never vary."""

import collections
import dataclasses

from kvwatch.agent.model.blind import blind_finding
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.node import new_id
from kvwatch.core.findings import Finding
from kvwatch.core.log import log
from kvwatch.core.reports import CLOCK_JUMP_S

FROZEN = "the agent was frozen, and acted on no finding meanwhile"
CLOCK_JUMPED = "the agent's clock jumped, so times from before and after it do not compare"
FOLDER_FAILS = "the agent's folder is full or cannot be written"
# A clock that two time services fight over is reported this often in so long, and no more.
MOST_REPORTS, MOST_REPORTS_IN_S = 10, 600.0
# A disk that hovers around full is one fault.
_SAME_FAULT_WITHIN_S = 45.0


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
