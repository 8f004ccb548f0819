"""Every engine that the agent knows to be running: from its hooks, its address or another agent."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kvwatch.agent.config.schema import LiveConfig, mode_from_environment
from kvwatch.agent.inventory.discovery import Discovery
from kvwatch.agent.inventory.ranks import LIVE, SILENT, STOPPED, Ranks, RankStatus
from kvwatch.agent.model import members
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.members import EngineHere, Peer
from kvwatch.agent.model.state import StateCell
from kvwatch.core.control import Mode, least_strict
from kvwatch.core.reports import FAILED, PASSED, EngineReport, Outcomes, RecentOutcomes
from kvwatch.engines import protection
from kvwatch.engines.model import Engine
from kvwatch.engines.protection import Covers, Level, Watch

# How the survey's reason ends when nothing listens at an address.
_DOWN = "ConnectError"
_Run = tuple[str, int, float]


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


@dataclasses.dataclass(eq=False)
class Inventory:
    config: LiveConfig
    ranks: Ranks
    discovery: Discovery
    cell: StateCell
    clocks: Clocks

    def __post_init__(self) -> None:
        self._fallback_mode = mode_from_environment()
        # Both are replaced whole, so readers need no lock. The first is by address.
        self._last_answers: dict[str, Engine] = {}
        self._recent: dict[_Run, tuple[RecentOutcomes, Outcomes]] = {}

    def step(self) -> None:
        survey = self.discovery.survey
        earlier = {url: e for url, e in self._last_answers.items() if url in survey.unreadable}
        self._last_answers = earlier | {engine.source: engine for engine in survey.engines}
        reports = [*(r for engine in survey.engines for r in engine.reports), *self.ranks.live()]
        recent, now = {}, self.clocks.awake()
        for run, report in {_run(r): r for r in reports if r.recent is None}.items():
            history = self._recent[run][0] if run in self._recent else RecentOutcomes()
            recent[run] = (history, history.update(report.counters.checks, now))
        self._recent = recent

    def mode_of(self, model: str | None = None) -> Mode:
        """The mode that is shown, and by which the policy decides."""
        return self.mode_among(r for r in self.ranks.all() if model in (None, r.report.facts.model))

    def mode_among(self, among: Iterable[RankStatus]) -> Mode:
        """Until one is set, the engines' own counts, so starting an agent tightens nothing."""
        if choice := self.cell.state.settings.mode:
            return choice.mode
        ranks = list(among)
        meant = {r.report.mode for r in ranks if r.state == LIVE and not r.report.mode_is_mistyped}
        if not meant and any(rank.report.mode_is_mistyped for rank in ranks):
            return Mode.OBSERVE
        return least_strict(*meant) or self._fallback_mode

    def with_recent(self, report: EngineReport) -> EngineReport:
        """Older hooks count only since they started, so the agent follows their counters."""
        if report.recent is None and (followed := self._recent.get(_run(report))):
            return dataclasses.replace(report, recent=followed[1])
        return report

    def engines(self, peers: Iterable[Peer], model: str | None = None) -> list[Watched]:
        """An engine's own agent knows best, and its hooks better than its address."""
        found = {e.engine: e for e in self._surveyed() if model in (None, e.model)}
        for peer in sorted(peers, key=lambda peer: peer.state == members.LIVE):
            for listed in peer.member.engines:
                if model in (None, listed.model) and listed.state != STOPPED:
                    found[listed.name] = _of_a_peer(peer, listed, found.get(listed.name))
        own = collections.defaultdict(list)
        for rank in self.ranks.all():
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
        named = self.config.current.engines
        return {
            url: why
            for url, why in self._unanswered().items()
            if url in named and url not in self._last_answers
        }

    def gone_quiet(self) -> list[Engine]:
        """What last answered at each address that is still asked, and does not."""
        unreadable = self.discovery.survey.unreadable
        return [engine for url, engine in self._last_answers.items() if url in unreadable]

    def _unanswered(self) -> dict[str, str]:
        """An engine that hangs, or turns the agent away, may well be serving."""
        unreadable = self.discovery.survey.unreadable
        return {url: why for url, why in unreadable.items() if not why.endswith(_DOWN)}

    def _surveyed(self) -> Iterator[Watched]:
        known = self._last_answers
        lost = [(known[url], why) for url, why in self._unanswered().items() if url in known]
        for engine, why in (*lost, *((e, None) for e in self.discovery.survey.engines)):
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
    node = peer.member.name
    engine = Watched(model=listed.model, engine=listed.name, role=listed.role)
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
