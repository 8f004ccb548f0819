"""Prometheus metrics of each model: its latch, its condition and its protection."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from kvwatch.agent.metrics.families import counter, gauge
from kvwatch.agent.policy import LEAK
from kvwatch.agent.process.urgency import giving_way
from kvwatch.agent.service import Agent
from kvwatch.agent.views.overview import Overview
from kvwatch.core.findings import Kind
from kvwatch.core.modes import Mode


def collect(agent: Agent, overview: Overview) -> Iterator[Metric]:
    models = overview.models()
    yield from _standings(overview, models)
    yield from _latches(agent, models)
    findings = counter("findings", "Findings taken. It survives restarts.", ["kind"])
    for kind in Kind:
        findings.add_metric([kind.value], agent.intake.counts[kind.value])
    text = "1 for the mode in force. Until one is set, the least strict of the engines'."
    modes, in_force = gauge("mode", text, ["mode"]), agent.mode_of()
    for mode in Mode:
        modes.add_metric([mode.value], mode is in_force)
    yield from (findings, modes)


def _standings(overview: Overview, models: list[str]) -> Iterator[Metric]:
    conditions = gauge("model_condition", "1, with the model's condition.", ["model", "condition"])
    modes = gauge("model_mode", "1, with the mode in force for the model.", ["model", "mode"])
    text = "1, with what becomes of the fault: stopped, reported, unproven or unseen."
    levels = gauge("model_protection", text, ["model", "fault", "level"])
    text = "1 while the hooks miss the fault on some engine, even if the canary sees it."
    missed = gauge("model_fault_unwatched", text, ["model", "fault"])
    for model in giving_way(models, 50):
        standing = overview.judge(model)
        conditions.add_metric([model, standing.condition.value], 1)
        modes.add_metric([model, standing.mode.value], 1)
        for fault, cover in standing.protection.faults.items():
            levels.add_metric([model, fault.value, cover.level.value], 1)
            missed.add_metric([model, fault.value], fault in standing.protection.missed)
    yield from (conditions, modes, levels, missed)


def _latches(agent: Agent, models: list[str]) -> Iterator[Metric]:
    disabled = gauge("model_disabled", "1 while the model is latched off.", ["model"])
    text = "1 while a leak that this node found keeps the model disabled."
    leaked = gauge("model_disabled_by_leak", text, ["model"])
    for model in giving_way(models, 200):
        disabled.add_metric([model], agent.switch.is_disabled(model))
        trips = agent.switch.state.model(model).trips.values()
        own = (trip for trip in trips if trip.node_id == agent.node.id)
        leaked.add_metric([model], any(trip.page == LEAK for trip in own))
    yield from (disabled, leaked)
