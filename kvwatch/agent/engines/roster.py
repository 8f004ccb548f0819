"""Every engine that the agent knows to be running: from its hooks, its address or another agent."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kvwatch.agent.engines.ranks import LIVE, SILENT, STOPPED, RankStatus
from kvwatch.agent.engines.watched import Watched
from kvwatch.agent.fleet import members
from kvwatch.agent.fleet.members import EngineHere, Peer
from kvwatch.core.recent import RecentOutcomes
from kvwatch.core.reports import EngineReport, Outcomes
from kvwatch.survey import protection
from kvwatch.survey.engines import Engine
from kvwatch.survey.protection import Level

if TYPE_CHECKING:
    from kvwatch.agent.service import Agent

# How the survey's reason ends when nothing listens at an address.
_DOWN = "ConnectError"
_Run = tuple[str, int, float]


class Roster:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        # Both are replaced whole, so readers need no lock. The first is by address.
        self._last_answers: dict[str, Engine] = {}
        self._recent: dict[_Run, tuple[RecentOutcomes, Outcomes]] = {}

    def step(self) -> None:
        agent, survey = self._agent, self._agent.lookout.survey
        earlier = {url: e for url, e in self._last_answers.items() if url in survey.unreadable}
        self._last_answers = earlier | {engine.source: engine for engine in survey.engines}
        reports = [*(r for engine in survey.engines for r in engine.reports), *agent.ranks.live()]
        recent, now = {}, agent.clocks.awake()
        for run, report in {_run(r): r for r in reports if r.recent is None}.items():
            history = self._recent[run][0] if run in self._recent else RecentOutcomes()
            recent[run] = (history, history.update(report.counters.checks, now))
        self._recent = recent

    def with_recent(self, report: EngineReport) -> EngineReport:
        """Older hooks count only since they started, so the agent follows their counters."""
        if report.recent is None and (followed := self._recent.get(_run(report))):
            return dataclasses.replace(report, recent=followed[1])
        return report

    def engines(self, model: str | None = None, *, fleet: bool = True) -> list[Watched]:
        """An engine's own agent knows best, and its hooks better than its address."""
        agent = self._agent
        found = {e.engine: e for e in self._surveyed() if model in (None, e.model)}
        peers = agent.fleet.peers() if fleet else []
        for peer in sorted(peers, key=lambda peer: peer.state == members.LIVE):
            for listed in peer.member.engines:
                if model in (None, listed.model) and listed.state != STOPPED:
                    found[listed.name] = _of_a_peer(peer, listed, found.get(listed.name))
        own = collections.defaultdict(list)
        for rank in agent.ranks.all():
            if model in (None, rank.report.facts.model):
                own[rank.report.facts.engine].append(rank)
        for name, ranks in own.items():
            surveyed = found[name].surveyed if name in found else None
            if running := [rank for rank in ranks if rank.state != STOPPED]:
                found[name] = self._of_ranks(running, surveyed)
            elif surveyed and {*map(_run, surveyed.reports)} & {_run(r.report) for r in ranks}:
                del found[name]  # it answered before it shut down
        return sorted(found.values(), key=lambda e: (e.model, e.role != "prefill", e.engine))

    def strangers(self) -> dict[str, str]:
        """Named engines that have never said which model they serve, each with the reason."""
        named = self._agent.config.engines
        return {
            url: why
            for url, why in self._unanswered().items()
            if url in named and url not in self._last_answers
        }

    def gone_quiet(self) -> list[Engine]:
        """What last answered at each address that is still asked, and does not."""
        unreadable = self._agent.lookout.survey.unreadable
        return [engine for url, engine in self._last_answers.items() if url in unreadable]

    def _unanswered(self) -> dict[str, str]:
        """An engine that hangs, or turns the agent away, may well be serving."""
        unreadable = self._agent.lookout.survey.unreadable
        return {url: why for url, why in unreadable.items() if not why.endswith(_DOWN)}

    def _surveyed(self) -> Iterator[Watched]:
        known = self._last_answers
        lost = [(known[url], why) for url, why in self._unanswered().items() if url in known]
        for engine, why in (*lost, *((e, None) for e in self._agent.lookout.survey.engines)):
            yield Watched(
                model=engine.model,
                engine=engine.name,
                role=engine.role,
                reports=[self.with_recent(report) for report in engine.reports],
                surveyed=engine,
                out_of_sight=why and f"it cannot be read: {why}",
            )

    def _of_ranks(self, ranks: Sequence[RankStatus], surveyed: Engine | None) -> Watched:
        ranks = sorted(ranks, key=lambda rank: rank.report.facts.rank)
        silent = [str(rank.report.facts.rank) for rank in ranks if rank.state != LIVE]
        facts = ranks[0].report.facts
        return Watched(
            model=facts.model,
            engine=facts.engine,
            role=facts.role,
            ranks=ranks,
            reports=[self.with_recent(rank.report) for rank in ranks],
            surveyed=surveyed,
            out_of_sight=f"rank {', '.join(silent)} went silent" if silent else None,
        )


def _of_a_peer(peer: Peer, listed: EngineHere, known: Watched | None) -> Watched:
    node, engine = (
        peer.member.name,
        Watched(model=listed.model, engine=listed.name, role=listed.role),
    )
    if listed.state not in (LIVE, SILENT):  # it too knows only the address
        if known:
            return known
        return dataclasses.replace(
            engine, told=listed.covers() if peer.state == members.LIVE else None
        )
    engine = known or engine
    if peer.state != members.LIVE:
        return dataclasses.replace(engine, out_of_sight=f"its agent on {node} is gone")
    told = listed.covers()
    if not (told or engine.reports):
        told = protection.alike(
            listed.role, Level.UNPROVEN, f"the agent on {node} is too old to say"
        )
    silence = "it went silent" if listed.state == SILENT else None
    return dataclasses.replace(engine, keeper=node, told=told, out_of_sight=silence)


def _run(report: EngineReport) -> _Run:
    return report.facts.engine, report.facts.rank, report.started
