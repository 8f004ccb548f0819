"""Prometheus metrics of each model, and of what acts for it: actions, the fleet and paging."""

import collections
import itertools
from collections.abc import Iterator

from prometheus_client.core import Metric

from kvwatch.agent.actions.base import STATES
from kvwatch.agent.alerting.pagerduty import FAILED, REJECTED, SENT
from kvwatch.agent.model import problems
from kvwatch.agent.model.members import LEFT, LIVE, LOST
from kvwatch.agent.model.policy import LEAK
from kvwatch.agent.status.metrics.families import Rows, counter, gauge, single
from kvwatch.agent.status.snapshot import Snapshot
from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind

_OF_NO_MODEL = (problems.FLEET_UNREACHABLE, problems.STORAGE)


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


def of_the_switch(now: Snapshot) -> Iterator[Metric]:
    text = "1 for the state of an action that holds a model out, or is bringing it back."
    jobs = (job for model in now.models for job in model.jobs)
    rows: Rows = (((j.model, j.action, s), j.state == s) for j in jobs for s in STATES)
    yield gauge("action_state", text, ["model", "action", "state"], rows)
    rows = (
        ([m.name], len({t.node_id for t in m.state.trips.values() if t.scope == "node"}))
        for m in now.models
    )
    yield gauge(
        "nodes_out", "Nodes that are taken out, or kept out, on their own.", ["model"], rows
    )
    if now.peers is not None:
        yield single(
            "fleet_connected",
            "1 while the fleet's store can be read and written.",
            not now.fleet_problem,
        )
        text = "1 once this node has ever read the fleet's state."
        yield single("fleet_joined", text, now.has_joined)
        behind = sum(not model.is_published for model in now.models)
        yield single(
            "fleet_unpublished_models", "Models with changes that the fleet's store lacks.", behind
        )
        states = [LIVE, *(peer.state for peer in now.peers)]
        rows = (([name], states.count(name)) for name in (LIVE, LEFT, LOST))
        yield gauge("fleet_nodes", "Agents that this one knows of.", ["state"], rows)
    yield from _alerts(now)
    yield single("storage_ok", "0 while the folder is full or failing.", not now.storage_problem)
    yield single("config_reload_ok", "0 if the last reload was refused.", not now.reload_problem)


def _alerts(now: Snapshot) -> Iterator[Metric]:
    is_on = bool(now.config.pagerduty.routing_key)
    yield single("paging_configured", "1 if this agent has a PagerDuty routing key.", is_on)
    yield single("outbox_depth", "Events that PagerDuty has yet to accept.", len(now.unsent))
    oldest, age_s = min((owed[1:3] for owed in now.unsent), default=(0, 0))
    text = "When the oldest of them fell due; 0 if there is none."
    yield single("outbox_oldest_timestamp_seconds", text, oldest)
    text = "How long that one has waited. It is right even if the agent's clock is not."
    yield single("outbox_oldest_age_seconds", text, age_s)
    opened = collections.Counter((alert.model or "", alert.name) for alert in now.alerts)
    names = [model.name for model in now.models]
    pairs = (
        (m, name) for name in problems.CLASSES for m in ([""] if name in _OF_NO_MODEL else names)
    )
    rows: Rows = itertools.chain(
        opened.items(), ((pair, 0) for pair in pairs if pair not in opened)
    )
    text = "Problems that call for a page and are not silenced, with or without a routing key."
    yield gauge("pages_open", text, ["model", "class"], rows)
    rows = (([result], now.attempts[result]) for result in (SENT, FAILED, REJECTED))
    yield counter("page_attempts", "Events offered to PagerDuty, by result.", ["result"], rows)
    yield single("silences_active", "Silences in force.", len(now.silences))
    end = max((silence.until for silence in now.silences.values()), default=0)
    text = "When the last of them ends; 0 if there is none."
    yield single("silences_end_timestamp_seconds", text, end)
