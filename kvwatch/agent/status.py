"""The agent's view of its node, as served at `/v1/status`."""

import dataclasses
import socket
from typing import Any

import kvwatch
from kvwatch.agent.ranks import RankStatus
from kvwatch.agent.service import Agent
from kvwatch.survey.engines import Engine

_RECENT = 20


def describe(agent: Agent) -> dict[str, Any]:
    return {
        "version": kvwatch.__version__,
        "deployment": agent.config.deployment,
        "node": socket.gethostname(),
        "mode": agent.mode_of().value,
        "models": [describe_model(agent, name) for name in agent.models()],
        "engines": [
            *map(_describe_rank, agent.ranks.all()),
            *map(_describe_unreported, unreported(agent)),
        ],
        "unreadable_engines": agent.lookout.survey.unreadable,
        "preflight": [dataclasses.asdict(result) for result in agent.vetting.results],
        "canary_idle_because": agent.canary.idle_because,
        "incidents": agent.store.incidents(_RECENT),
        "events": agent.store.events(_RECENT),
    }


def describe_model(agent: Agent, name: str) -> dict[str, Any]:
    latch = agent.switch.control.latches.get(name)
    canary = agent.canary.latest.get(name)
    live = [report for report in agent.ranks.live() if report.facts.model == name]
    return {
        "name": name,
        "state": "disabled" if latch else "serving",
        "latch": dataclasses.asdict(latch) if latch else None,
        "held_engines": [engine.name for engine in agent.vetting.held if engine.model == name],
        # Without one, a latch fails /readyz but no engine refuses anything.
        "hooked_ranks": len(live),
        "refusing_ranks": sum(report.disabled for report in live),
        "canary": dataclasses.asdict(canary.result) | {"time": canary.time} if canary else None,
    }


def unreported(agent: Agent) -> list[Engine]:
    """Engines that answer over HTTP and have no hooks reporting to this agent's folder."""
    reporting = {report.facts.engine for report in agent.ranks.live()}
    return [engine for engine in agent.lookout.survey.engines if engine.name not in reporting]


def _describe_unreported(engine: Engine) -> dict[str, Any]:
    facts = ("role", "model", "version", "pool_tokens", "page_size", "context_length")
    return {
        "engine": engine.name,
        "url": engine.source,
        **{name: getattr(engine, name) for name in (*facts, "input_limit")},
        "rank": None,
        "state": "no_report",
        "hooks": {},
        "coverage": {},
        "counters": None,
    }


def _describe_rank(rank: RankStatus) -> dict[str, Any]:
    report = dataclasses.asdict(rank.report)
    del report["sequence"]
    return {**report.pop("facts"), "state": rank.state, **report, "mode": rank.report.mode.value}
