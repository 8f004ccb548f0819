"""Each engine as a whole: what its hooks cover, and what its ranks have checked."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from kvwatch.agent.inventory.ranks import RankStatus
from kvwatch.core.reports import FAILED, PASSED, EngineReport
from kvwatch.engines import protection
from kvwatch.engines.model import Engine
from kvwatch.engines.protection import Covers, Level, Watch


@dataclass(frozen=True, kw_only=True)
class Watched:
    model: str
    engine: str
    role: str
    # Those that report to this agent's folder.
    ranks: Sequence[RankStatus] = ()
    # Of those ranks, or else as they came over HTTP.
    reports: Sequence[EngineReport] = ()
    # As it last answered at its address.
    surveyed: Engine | None = None
    # The node whose agent its hooks report to, if that is another.
    keeper: str | None = None
    # What that agent says of it.
    told: Covers | None = None
    # Why nothing recent is known of it.
    out_of_sight: str | None = None

    @functools.cached_property
    def covers(self) -> Covers:
        if self.out_of_sight:
            return protection.alike(self.role, Level.UNSEEN, self.out_of_sight)
        return self.told or protection.of_ranks(self.role, self.reports)

    @property
    def watch(self) -> Watch:
        return protection.watch_of(self.covers.values())


def groups(reports: Sequence[EngineReport]) -> list[list[EngineReport]]:
    """The ranks that see the same requests: a leader, then those up to the next leader.

    Ranks whose leader is on another node are in none, as its agent counts their requests.
    """
    found: list[list[EngineReport]] = []
    for report in sorted(reports, key=lambda report: (report.facts.engine, report.facts.rank)):
        if report.facts.leader:
            found.append([report])
        elif found and found[-1][0].facts.engine == report.facts.engine:
            found[-1].append(report)
    return found


def outcomes(group: Sequence[EngineReport], check: str) -> dict[str, int]:
    """A request is verified when all of its ranks say so, and failed or skipped when one does."""
    counts = [report.counters.checks.get(check, {}) for report in group]
    return {
        outcome: (min if outcome == PASSED else max)(count.get(outcome, 0) for count in counts)
        for outcome in sorted({PASSED, FAILED}.union(*counts))
    }
