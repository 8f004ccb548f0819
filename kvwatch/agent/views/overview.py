"""Each model's condition and protection. The page, the API and the metrics all show these."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from kvwatch.agent.actions import engines as engine_latch
from kvwatch.agent.actions import fleet as fleet_latch
from kvwatch.agent.actions.base import FAILED, PENDING
from kvwatch.agent.actions.runner import OUT, Job
from kvwatch.agent.engines import holdouts
from kvwatch.agent.engines.holdouts import Holdout
from kvwatch.agent.fleet import introduction
from kvwatch.agent.fleet.members import LIVE
from kvwatch.agent.policy import LEAK, problem_class
from kvwatch.agent.service import Agent
from kvwatch.core.modes import Mode
from kvwatch.survey import protection
from kvwatch.survey.protection import Level, Protection, Watch

_Item = TypeVar("_Item")


class Condition(str, Enum):
    """Gravest first. The first that applies is the model's."""

    LEAKING = "leaking"
    PARTLY_DISABLED = "partly_disabled"
    DISABLED = "disabled"
    REFUSED = "refused"
    UNWATCHED = "unwatched"
    PARTLY_WATCHED = "partly_watched"
    NOT_SERVING = "not_serving"
    TROUBLED = "troubled"
    UNPROVEN = "unproven"
    OBSERVED = "observed"
    SERVING = "serving"


@dataclass(frozen=True, kw_only=True)
class Standing:
    condition: Condition
    # Goes on from the model's name to make a sentence.
    summary: str
    protection: Protection
    mode: Mode
    # The classes of its open incidents that call for a page, on any node.
    problems: list[str]
    holdouts: list[Holdout]
    confirmed_nodes: list[str]
    unconfirmed_nodes: list[str]


class Overview:
    """Sorts the agent's memory by model once, so that judging them all takes linear time."""

    def __init__(self, agent: Agent, only: str | None = None) -> None:
        self._agent = agent
        self._peers = agent.fleet.peers()
        self.engines = _by_model(agent.roster.engines(only), lambda engine: engine.model)
        self.ranks = _by_model(agent.ranks.all(), lambda rank: rank.report.facts.model)
        self.jobs = _by_model(agent.actions.jobs(only), lambda job: job.model)
        self.held = _by_model(agent.vetting.held, lambda engine: engine.model)
        # Model -> the ids of the other nodes that have engines of it.
        self.served_by = collections.defaultdict(set)
        for peer in self._peers:
            for engine in peer.member.engines:
                self.served_by[engine.model].add(peer.member.id)
        # What an agent said before it went may have ended since.
        live = [peer.member for peer in self._peers if peer.state == LIVE]
        self._probed = {*introduction.probed(agent), *(m for node in live for m in node.probed)}
        incidents: list[dict[str, Any]] = [
            *agent.open_incidents.known,
            *(incident for node in live for incident in node.incidents),
        ]
        self._problems = collections.defaultdict(set)
        for incident in incidents:
            if incident.get("pages", True):
                self._problems[incident["model"]].add(incident["class"])
        for unstored in agent.intake.held():
            if problem_class(unstored.finding.kind) == LEAK:
                self._problems[unstored.finding.model].add(LEAK)

    def models(self) -> list[str]:
        """A leak still matters once its engine has gone."""
        leaking = (name for name, problems in self._problems.items() if LEAK in problems)
        running = (name for name, engines in self.engines.items() if engines)
        return sorted({*self._agent.models(), *leaking, *running})

    def judge(self, name: str) -> Standing:
        agent, engines = self._agent, self.engines[name]
        cover = protection.of_model(
            [(engine.engine, engine.role, engine.covers) for engine in engines],
            is_probed=name in self._probed,
        )
        serving = holdouts.find(agent, agent.switch.state.model(name), engines, self.jobs[name])
        confirmed, unconfirmed = self._confirmations(name, serving)
        if latch := agent.switch.control.latches.get(name):
            others = [node for node in unconfirmed if node != agent.node.name]
            condition, summary = _of_a_latch(latch.scope, serving, others, self.jobs[name])
        else:
            condition, summary = self._without_a_latch(name, cover)
        return Standing(
            condition=condition,
            summary=summary,
            protection=cover,
            mode=agent.mode_among(self.ranks[name]),
            problems=sorted(self._problems[name]),
            holdouts=serving,
            confirmed_nodes=confirmed,
            unconfirmed_nodes=unconfirmed,
        )

    def _confirmations(self, name: str, serving: list[Holdout]) -> tuple[list[str], list[str]]:
        agent, state = self._agent, self._agent.switch.state.model(name)
        if not state.trips:
            return [], []
        here = introduction.model_here(agent, name, self.jobs[name])
        nodes = [(agent.node.name, here.confirmed and not serving)]
        for peer in self._peers:
            # A node whose agent has gone matters only if it had engines of the model.
            if peer.state == LIVE or peer.member.id in self.served_by[name]:
                has_latched = peer.has_latched(name, state.outage)
                nodes.append((peer.member.name, has_latched and peer.member.models[name].confirmed))
        return (
            sorted(node for node, is_done in nodes if is_done),
            sorted(node for node, is_done in nodes if state.is_out_everywhere and not is_done),
        )

    def _without_a_latch(self, name: str, cover: Protection) -> tuple[Condition, str]:
        agent, engines, problems = self._agent, self.engines[name], self._problems[name]
        is_heard = any(not engine.out_of_sight for engine in engines)
        if agent.switch.control.refuse_all:
            return Condition.REFUSED, "is refused until this node reaches etcd"
        if LEAK in problems:
            now = "still serving" if is_heard else "not disabled"
            return Condition.LEAKING, f"had a leak and is {now}"
        if not engines:
            return Condition.NOT_SERVING, "is not serving: no running engine of it is known"
        if not is_heard:
            return Condition.UNWATCHED, "is out of sight: it is down, or serving unwatched"
        if cover.watch is Watch.UNWATCHED:
            return Condition.UNWATCHED, "is serving, but not watched"
        if cover.watch is Watch.PARTLY_WATCHED:
            return Condition.PARTLY_WATCHED, "is serving, but only partly watched"
        if problems or self.held[name] or agent.switch.state.model(name).trips:
            return Condition.TROUBLED, "is serving, with an open problem"
        if cover.watch is Watch.UNPROVEN:
            return Condition.UNPROVEN, "is serving, but not yet seen to be watched"
        if any(found.level is Level.REPORTED for found in cover.faults.values()):
            return Condition.OBSERVED, "is serving and watched, but faults are only reported"
        return Condition.SERVING, "is serving and watched"


def _of_a_latch(
    scope: str, serving: list[Holdout], late_nodes: list[str], jobs: list[Job]
) -> tuple[Condition, str]:
    ranks = sum(holdout.serving_ranks for holdout in serving)
    engines = sum(not holdout.serving_ranks for holdout in serving)
    # The counts say more than these two actions would.
    told = (engine_latch.NAME, fleet_latch.NAME if late_nodes else None)
    open_actions = [
        job.action
        for job in jobs
        if job.goal == OUT and job.state in (PENDING, FAILED) and job.action not in told
    ]
    doubts = [
        _counted(ranks, "rank still serves", "ranks still serve"),
        _counted(engines, "engine may still serve", "engines may still serve"),
        _counted(len(late_nodes), "node has not confirmed", "nodes have not confirmed"),
        *(f"the action {action} is not confirmed" for action in open_actions),
    ]
    disabled = "is disabled" if scope == "model" else "is disabled on this node"
    if any(doubts):
        return Condition.PARTLY_DISABLED, f"{disabled}, but {' and '.join(filter(None, doubts))}"
    return Condition.DISABLED, disabled


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}" if count else ""


def _by_model(items: Iterable[_Item], model: Callable[[_Item], str]) -> dict[str, list[_Item]]:
    found = collections.defaultdict(list)
    for item in items:
        found[model(item)].append(item)
    return found
