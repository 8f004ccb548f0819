"""Describes this agent to the others."""

import collections
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING

import kvwatch
from kvwatch.agent.actions import engines as engine_latch
from kvwatch.agent.actions.base import CONFIRMED, SKIPPED
from kvwatch.agent.actions.runner import Job
from kvwatch.agent.fleet.members import EngineHere, Member, ModelHere, PageHere
from kvwatch.agent.wire import changed
from kvwatch.canary.verdicts import Verdict
from kvwatch.survey import live

if TYPE_CHECKING:
    from kvwatch.agent.service import Agent

_MAX_LISTED = 100
# A canary whose last verdict is this many intervals old is not counted on.
_STALE_INTERVALS = 3


def introduce(agent: "Agent") -> Member:
    """It holds nothing that changes all the time, as every change goes to every node."""
    incidents = agent.open_incidents.refresh()[:_MAX_LISTED]
    jobs = collections.defaultdict(list)
    for job in agent.actions.jobs():
        jobs[job.model].append(job)
    return Member(
        id=agent.node.id,
        name=agent.node.name,
        host=socket.gethostname(),
        version=kvwatch.__version__,
        mode=agent.mode_of().value,
        models={
            name: model_here(agent, name, jobs[name])
            for name, state in agent.switch.state.models.items()
            if state.trips
        },
        engines=_engines(agent),
        probed=probed(agent),
        pages=tuple(
            PageHere(
                problem=changed(page.problem, details={}), delivered=page.triggered is not None
            )
            for page in agent.outbox.pages()
            if page.is_open and agent.config.pagerduty.routing_key
        )[:_MAX_LISTED],
        incidents=tuple(
            {key: i[key] for key in ("id", "model", "class", "opened", "pages")} for i in incidents
        ),
        addresses=agent.canary.sight.addresses,
        canary=agent.canary.duties,
    )


def probed(agent: "Agent") -> tuple[str, ...]:
    """The models on which this agent's canary is reaching verdicts."""
    config = agent.config.canary
    since = agent.clock() - _STALE_INTERVALS * config.interval_s
    return tuple(
        model
        for model, last in sorted(agent.canary.latest.items())
        if config.enabled and last.result.verdict is not Verdict.INCONCLUSIVE and last.time >= since
    )


def model_here(agent: "Agent", name: str, jobs: Iterable[Job]) -> ModelHere:
    actions = {job.action: job.state for job in jobs}
    latched = agent.switch.is_disabled(name)
    return ModelHere(
        latched=latched,
        confirmed=latched and actions.get(engine_latch.NAME) in (CONFIRMED, SKIPPED),
        outage=agent.switch.state.model(name).outage,
        actions=actions,
    )


def _engines(agent: "Agent") -> tuple[EngineHere, ...]:
    surveyed = {engine.name: engine for engine in agent.lookout.survey.engines}
    found = {
        name: EngineHere(
            name=name,
            model=e.model,
            role=e.role,
            state="no_report",
            url=e.source,
            instance=e.instance,
        )
        for name, e in surveyed.items()
        if live.is_local(e) or e.source in agent.config.engines
    }
    for rank in sorted(agent.ranks.all(), key=lambda rank: -rank.report.facts.rank):
        facts = rank.report.facts
        found[facts.engine] = EngineHere(
            name=facts.engine,
            model=facts.model,
            role=facts.role,
            state=rank.state,
            url=surveyed[facts.engine].source if facts.engine in surveyed else None,
            has_server=facts.rank == 0 or facts.engine in surveyed,
        )
    for engine in agent.roster.engines(fleet=False):
        if listed := found.get(engine.engine):
            faults = tuple((f.value, c.level.value, c.why) for f, c in engine.covers.items())
            found[engine.engine] = changed(listed, faults=faults)
    return tuple(found[name] for name in sorted(found))
