"""Prometheus metrics of each engine rank: its pool, and the state and cost of its hooks."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from kvwatch.agent.engines.ranks import LIVE, STOPPED
from kvwatch.agent.metrics.families import RANK, counter, gauge, of_rank
from kvwatch.agent.service import Agent
from kvwatch.agent.views import status
from kvwatch.agent.views.overview import Overview
from kvwatch.core.reports import ACTIVE, EngineFacts, EngineReport, Gauge, Total
from kvwatch.preflight.results import Status
from kvwatch.survey import protection
from kvwatch.survey.engines import Engine
from kvwatch.survey.protection import Watch

# Metric -> the engine fact behind it, and its help.
_SIZES = {
    "kv_pool_tokens": ("pool_tokens", "Tokens that the KV pool holds."),
    "context_length_tokens": ("context_length", "The model's context length."),
    "input_limit_tokens": ("input_limit", "The longest prompt that the engine admits."),
    "page_size_tokens": ("page_size", "Tokens in one page."),
}
_GAUGES = {
    Gauge.POOL_USED_TOKENS: "Tokens of the pool that requests or the prefix cache hold.",
    Gauge.LATE_WRITE_DELAY_STEPS: "The most steps until a write to a sealed page is found.",
    Gauge.LATE_WRITE_DELAY_SECONDS: "That delay in seconds, at the pace of the last 64 steps.",
}


def collect(agent: Agent, overview: Overview, reports: list[EngineReport]) -> Iterator[Metric]:
    yield from _sizes(agent, reports)
    yield from _gauges(reports)
    yield from _coverage(agent, overview, reports)
    yield from _hooks(reports)
    yield from _preflight(agent)


def _sizes(agent: Agent, reports: list[EngineReport]) -> Iterator[Metric]:
    sized: list[tuple[list[str], EngineFacts | Engine]] = [
        *((of_rank(report.facts), report.facts) for report in reports),
        *(([e.model, e.name, e.role, ""], e) for e in status.unreported(agent)),
    ]
    for name, (fact, text) in _SIZES.items():
        family = gauge(name, text, RANK)
        for labels, engine in sized:
            if (value := getattr(engine, fact)) is not None:
                family.add_metric(labels, value)
        yield family
    text = "The pool less the context length. Below 0, a prompt that fits the model may not fit."
    headroom = gauge("kv_pool_headroom_tokens", text, RANK)
    for labels, engine in sized:
        if engine.context_length is not None:
            headroom.add_metric(labels, engine.pool_tokens - engine.context_length)
    yield headroom


def _gauges(reports: list[EngineReport]) -> Iterator[Metric]:
    for name, text in _GAUGES.items():
        family = gauge(name.value, text, RANK)
        for report in reports:
            if name.value in report.gauges:
                family.add_metric(of_rank(report.facts), report.gauges[name.value])
        yield family


def _coverage(agent: Agent, overview: Overview, reports: list[EngineReport]) -> Iterator[Metric]:
    up = gauge("engine_up", "1 while the rank reports, 0 once it has gone silent.", RANK)
    for rank in agent.ranks.all():
        if rank.state != STOPPED:
            up.add_metric(of_rank(rank.report.facts), rank.state == LIVE)
    seen = gauge("engine_watched", "0 while some fault would go unseen on the engine.", RANK[:3])
    for engine in (engine for engines in overview.engines.values() for engine in engines):
        if engine.ranks or engine.surveyed:
            is_watched = engine.watch in (Watch.WATCHED, Watch.UNPROVEN)
            seen.add_metric([engine.model, engine.engine, engine.role], is_watched)
    text = "1 if the rank can run the check, and is not skipping its requests."
    active = gauge("check_active", text, [*RANK, "check"])
    for report in reports:
        for check, state in protection.coverage([agent.roster.with_recent(report)]).items():
            active.add_metric(of_rank(report.facts, check), state == ACTIVE)
    yield from (up, seen, active)


def _hooks(reports: list[EngineReport]) -> Iterator[Metric]:
    errors = counter("hook_errors", "Exceptions caught inside the hooks.", RANK)
    lost = counter("lost_events", "Findings that the rank had no room for.", RANK)
    busy = counter("hook_busy_seconds", "Time in a hook while it was timed.", [*RANK, "hook"])
    timed = counter("hook_timed_seconds", "How long the hooks were timed: 1 s in every 10.", RANK)
    for report in reports:
        labels, counters = of_rank(report.facts), report.counters
        errors.add_metric(labels, sum(counters.hook_errors.values()))
        lost.add_metric(labels, counters.totals.get(Total.LOST_EVENTS.value, 0))
        timed.add_metric(labels, counters.timed_s)
        for hook, seconds in counters.hook_s.items():
            busy.add_metric([*labels, hook], seconds)
    yield from (errors, lost, busy, timed)


def _preflight(agent: Agent) -> Iterator[Metric]:
    vetting, labels = agent.vetting, RANK[:3]
    worst: dict[str, dict[str, Status]] = {}
    for result in sorted(vetting.results, key=lambda r: list(Status).index(r.status)):
        for name in result.engines:
            worst.setdefault(name, {})[result.check] = result.status
    text = "1 for a preflight check's worst result on the engine."
    results = gauge("preflight", text, [*labels, "check", "result"])
    held = gauge("engine_held", "1 while /readyz holds a new engine back.", labels)
    held_names = {engine.name for engine in vetting.held}
    for engine in vetting.engines:
        names = [engine.model, engine.name, engine.role]
        held.add_metric(names, engine.name in held_names)
        for check, found in worst.get(engine.name, {}).items():
            for option in Status:
                results.add_metric([*names, check, option.value], option is found)
    yield from (results, held)
