"""The agent's view of its node and its fleet, as served at `/v1/status`."""

import dataclasses
from typing import Any

import kvwatch
from kvwatch.agent import history, model_names
from kvwatch.agent.engines import ranks
from kvwatch.agent.engines.ranks import RankStatus
from kvwatch.agent.fleet.members import LEFT, LIVE, Peer
from kvwatch.agent.service import Agent
from kvwatch.agent.views.overview import Overview
from kvwatch.survey import protection
from kvwatch.survey.engines import Engine

SERVING, DISABLED, UNKNOWN = "serving", "disabled", "unknown"
_RECENT = 20


def describe(agent: Agent) -> dict[str, Any]:
    agent.open_incidents.refresh()
    overview, fleet = Overview(agent), agent.fleet
    return {
        "version": kvwatch.__version__,
        "deployment": agent.config.deployment,
        "node": agent.node.name,
        "mode": agent.mode_of().value,
        "models": [_describe_model(agent, name, overview) for name in overview.models()],
        "engines": [
            *(_describe_rank(agent, rank) for rank in agent.ranks.all()),
            *map(_describe_unreported, unreported(agent)),
        ],
        "gpus": [dataclasses.asdict(gpu) for gpu in agent.gpus.all()],
        "gpu_problem": agent.gpus.problem,
        "unreadable_engines": agent.lookout.survey.unreadable,
        "unknown_readyz": agent.readiness_checks.unknown(model_names.served(agent)),
        "preflight": [dataclasses.asdict(result) for result in agent.vetting.results],
        "canary_idle_because": agent.canary.idle_because,
        "incidents": [
            incident | {"state": "open" if incident["closed"] is None else "closed"}
            for incident in _incidents(agent)
        ],
        "events": agent.store.events(_RECENT, actions=history.BY_THE_SWITCH),
        "fleet": {
            "connected": not fleet.problem,
            "problem": fleet.problem,
            "joined": agent.switch.state.joined,
            "refusing_all": agent.switch.control.refuse_all,
            "nodes": [
                node.member.model_dump(exclude={"left", "pages"}) | {"state": node.state}
                for node in _nodes(agent)
            ],
        }
        if fleet.is_shared
        else None,
        "paging": _paging(agent),
        "silences": [{"id": key, **s.model_dump()} for key, s in agent.pager.silences().items()],
        "storage_problem": agent.triage.storage_problem,
        "reload_problem": agent.reload_problem,
    }


def model_state(agent: Agent, name: str) -> str:
    """The switch's position, as `/readyz` gives it."""
    control = agent.switch.control
    return DISABLED if name in control.latches else UNKNOWN if control.refuse_all else SERVING


def describe_model(agent: Agent, name: str) -> dict[str, Any]:
    agent.open_incidents.refresh()
    return _describe_model(agent, name, Overview(agent, only=name))


def _describe_model(agent: Agent, name: str, overview: Overview) -> dict[str, Any]:
    latch, state = agent.switch.control.latches.get(name), agent.switch.state.model(name)
    canary, standing = agent.canary.latest.get(name), overview.judge(name)
    live = [rank.report for rank in overview.ranks[name] if rank.state == ranks.LIVE]
    return {
        "name": name,
        # Where the switch stands. What has come of that is the condition.
        "state": DISABLED if agent.switch.control.disables(name) else SERVING,
        "condition": standing.condition.value,
        "summary": standing.summary,
        "mode": standing.mode.value,
        "protection": standing.protection.describe(),
        "problems": standing.problems,
        "latch": dataclasses.asdict(latch) if latch else None,
        "disables_seen": state.fingerprint,
        "holdouts": [dataclasses.asdict(holdout) for holdout in standing.holdouts],
        "held_engines": [engine.name for engine in overview.held[name]],
        # Without one, a latch fails /readyz but no engine here refuses anything.
        "hooked_ranks": len(live),
        "refusing_ranks": sum(report.disabled for report in live),
        "has_engines": bool(
            overview.engines[name] or overview.ranks[name] or overview.served_by[name]
        ),
        "published": agent.fleet.has_published(name),
        "confirmed_nodes": standing.confirmed_nodes,
        "unconfirmed_nodes": standing.unconfirmed_nodes,
        "nodes_out": {t.node: t.reason for t in state.trips.values() if t.scope == "node"},
        "workers_out": sorted({worker.url for worker in state.workers.values() if worker.out}),
        "actions": [
            {key: getattr(job, key) for key in ("action", "goal", "state", "detail")}
            for job in overview.jobs[name]
        ],
        "last_enable": state.enable and state.enable.model_dump(exclude={"admitted"}),
        "enabling": agent.comeback.stages.get(name),
        "canary": dataclasses.asdict(canary.result) | {"time": canary.time} if canary else None,
        "canary_node": agent.canary.runner(name),
    }


def _incidents(agent: Agent) -> list[dict[str, Any]]:
    """The latest, and then those that are older and still open."""
    latest = agent.store.incidents(_RECENT)
    first = min((incident["id"] for incident in latest), default=0)
    older = (incident for incident in agent.open_incidents.known if incident["id"] < first)
    return latest + [
        {key: incident[key] for key in latest[0]}
        for incident in sorted(older, key=lambda incident: incident["id"], reverse=True)
    ]


def _nodes(agent: Agent) -> list[Peer]:
    nodes = [Peer(agent.member(), LIVE), *agent.fleet.peers()]
    return sorted(nodes, key=lambda node: (node.state == LEFT, node.member.name))


def _paging(agent: Agent) -> dict[str, Any]:
    outbox, is_on = agent.outbox, bool(agent.config.pagerduty.routing_key)
    return {
        "configured": is_on,
        "open": [page.problem.key for page in outbox.pages() if page.is_open],
        "waiting": [
            {
                "key": delivery.page.problem.key,
                "action": delivery.action,
                "since": agent.clocks.to_wall(delivery.since),
                "problem": outbox.failure(delivery.page.problem.key),
            }
            for delivery in (outbox.waiting() if is_on else ())
        ],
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


def _describe_rank(agent: Agent, rank: RankStatus) -> dict[str, Any]:
    latest = agent.roster.with_recent(rank.report)
    report = dataclasses.asdict(latest)
    del report["sequence"]
    report |= {"mode": latest.mode.value, "coverage": protection.coverage([latest])}
    return {**report.pop("facts"), "state": rank.state, **report}
