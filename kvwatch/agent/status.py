"""The agent's view of its node, as served at `/v1/status`."""

import dataclasses
import socket
from typing import Any

import httpx

import kvwatch
from kvwatch.agent.ranks import LIVE, RankStatus
from kvwatch.agent.service import Agent
from kvwatch.canary.discovery import Engine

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
            *(dataclasses.asdict(engine) | _unreported(engine) for engine in unreported(agent)),
        ],
        "unreadable_engines": agent.canary.survey.unreadable,
        "canary_idle_because": agent.canary.idle_because,
        "incidents": agent.store.incidents(_RECENT),
        "events": agent.store.events(_RECENT),
    }


def describe_model(agent: Agent, name: str) -> dict[str, Any]:
    latch = agent.switch.control.latches.get(name)
    canary = agent.canary.latest.get(name)
    live = [r.report for r in agent.ranks.all() if r.state == LIVE and r.report.facts.model == name]
    return {
        "name": name,
        "state": "disabled" if latch else "serving",
        "latch": dataclasses.asdict(latch) if latch else None,
        # Without one, a latch fails /readyz but no engine refuses anything.
        "hooked_ranks": len(live),
        "refusing_ranks": sum(report.disabled for report in live),
        "canary": dataclasses.asdict(canary.result) | {"time": canary.time} if canary else None,
    }


def unreported(agent: Agent) -> list[Engine]:
    """Engines that answer over HTTP and have no hooks reporting to this agent's folder."""
    reporting = {rank.report.facts.engine for rank in agent.ranks.all() if rank.state == LIVE}
    return [
        engine for engine in agent.canary.survey.engines if engine_name(engine) not in reporting
    ]


def engine_name(engine: Engine) -> str:
    """The name that this engine's hooks would give it."""
    url = httpx.URL(engine.url)
    local = url.host in ("127.0.0.1", "localhost", "::1")
    port = url.port or {"http": 80, "https": 443}[url.scheme]
    return f"{socket.gethostname() if local else url.host}:{port}"


def _unreported(engine: Engine) -> dict[str, Any]:
    return {
        "engine": engine_name(engine),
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
