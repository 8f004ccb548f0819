"""Prometheus metrics of each model: its latch, its condition and its protection."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from kvwatch.agent.model.policy import LEAK
from kvwatch.agent.status.metrics.families import Rows, counter, gauge
from kvwatch.agent.status.snapshot import Snapshot
from kvwatch.core.findings import Kind
from kvwatch.core.modes import Mode


def collect(now: Snapshot) -> Iterator[Metric]:
    models, node = now.models, now.node.id
    rows: Rows = (([m.name, m.condition.value], 1) for m in models)
    yield gauge("model_condition", "1, with the model's condition.", ["model", "condition"], rows)
    rows = (([m.name, m.mode.value], 1) for m in models)
    yield gauge("model_mode", "1, with the mode in force for the model.", ["model", "mode"], rows)
    text = "1, with what becomes of the fault: stopped, reported, unproven or unseen."
    rows = (
        ([m.name, f.value, c.level.value], 1)
        for m in models
        for f, c in m.protection.faults.items()
    )
    yield gauge("model_protection", text, ["model", "fault", "level"], rows)
    text = "1 while the hooks miss the fault on some engine, even if the canary sees it."
    rows = (
        ([m.name, f.value], f in m.protection.missed) for m in models for f in m.protection.faults
    )
    yield gauge("model_fault_unwatched", text, ["model", "fault"], rows)
    rows = (([m.name], m.latch is not None) for m in models)
    yield gauge("model_disabled", "1 while the model is latched off.", ["model"], rows)
    text = "1 while a leak that this node found keeps the model disabled."
    rows = (
        ([m.name], any((t.node_id, t.page) == (node, LEAK) for t in m.state.trips.values()))
        for m in models
    )
    yield gauge("model_disabled_by_leak", text, ["model"], rows)
    rows = (([kind.value], now.findings[kind.value]) for kind in Kind)
    yield counter("findings", "Findings taken. It survives restarts.", ["kind"], rows)
    text = "1 for the mode in force. Until one is set, the least strict of the engines'."
    yield gauge("mode", text, ["mode"], (([mode.value], mode is now.mode) for mode in Mode))
