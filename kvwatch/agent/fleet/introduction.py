"""Describes this agent to the others."""

import contextlib
import socket
from typing import TYPE_CHECKING

import kvwatch
from kvwatch.agent.actions import engines as engine_latch
from kvwatch.agent.actions.base import CONFIRMED, SKIPPED
from kvwatch.agent.fleet.members import EngineHere, Member, ModelHere, PageHere
from kvwatch.agent.storage.store import STORAGE_ERRORS
from kvwatch.agent.wire import changed
from kvwatch.survey import live

if TYPE_CHECKING:
    from kvwatch.agent.service import Agent

_MAX_LISTED = 100


def introduce(agent: "Agent") -> Member:
    """It holds nothing that changes all the time, as every change goes to every node."""
    incidents = []
    with contextlib.suppress(*STORAGE_ERRORS):
        incidents = agent.store.open_incidents()[:_MAX_LISTED]
    return Member(
        id=agent.node.id,
        name=agent.node.name,
        host=socket.gethostname(),
        version=kvwatch.__version__,
        mode=agent.mode_of().value,
        models={
            name: _model(agent, name)
            for name, state in agent.switch.state.models.items()
            if state.trips
        },
        engines=_engines(agent),
        pages=tuple(
            PageHere(
                problem=changed(page.problem, details={}), delivered=page.triggered is not None
            )
            for page in agent.outbox.pages()
            if page.is_open and agent.config.pagerduty.routing_key
        )[:_MAX_LISTED],
        incidents=tuple(
            {key: i[key] for key in ("id", "model", "class", "opened")} for i in incidents
        ),
        addresses=agent.canary.sight.addresses,
        canary=agent.canary.duties,
    )


def _model(agent: "Agent", name: str) -> ModelHere:
    actions = {job.action: job.state for job in agent.actions.jobs(name)}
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
    return tuple(found[name] for name in sorted(found))
