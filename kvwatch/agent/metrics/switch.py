"""Prometheus metrics of the actions, the fleet, paging, storage and the settings."""

import collections
import itertools
from collections.abc import Iterator

from prometheus_client.core import Metric

from kvwatch.agent.actions.base import STATES
from kvwatch.agent.fleet.members import LEFT, LIVE, LOST
from kvwatch.agent.metrics.families import counter, labelled, single
from kvwatch.agent.paging import problems, sender
from kvwatch.agent.service import Agent

_OF_NO_MODEL = (problems.FLEET_UNREACHABLE, problems.STORAGE)


def collect(agent: Agent) -> Iterator[Metric]:
    yield labelled(
        "action_state",
        "1 for the state of an action that holds a model out, or is bringing it back.",
        ["model", "action", "state"],
        (((j.model, j.action, s), j.state == s) for j in agent.actions.jobs() for s in STATES),
    )
    yield from _fleet(agent)
    yield from _paging(agent)
    yield single(
        "storage_ok", "0 while the folder is full or failing.", not agent.triage.storage_problem
    )
    yield single("config_reload_ok", "0 if the last reload was refused.", not agent.reload_problem)


def _fleet(agent: Agent) -> Iterator[Metric]:
    fleet, state = agent.fleet, agent.switch.state
    yield labelled(
        "nodes_out",
        "Nodes that are taken out, or kept out, on their own.",
        ["model"],
        {
            (name,): len({t.node_id for t in state.model(name).trips.values() if t.scope == "node"})
            for name in agent.models()
        },
    )
    if fleet.is_shared:
        states = collections.Counter([LIVE, *(peer.state for peer in fleet.peers())])
        unpublished = sum(not fleet.has_published(name) for name in state.models)
        yield single("fleet_connected", "1 while etcd can be read and written.", not fleet.problem)
        yield single(
            "fleet_joined", "1 once this node has ever read the fleet's state.", state.joined
        )
        yield single(
            "fleet_unpublished_models", "Models with changes that etcd lacks.", unpublished
        )
        counts = {(name,): states[name] for name in (LIVE, LEFT, LOST)}
        yield labelled("fleet_nodes", "Agents that this one knows of.", ["state"], counts)


def _paging(agent: Agent) -> Iterator[Metric]:
    is_on = bool(agent.config.pagerduty.routing_key)
    waiting = agent.outbox.waiting() if is_on else []
    pages = collections.Counter(
        (page.problem.model or "", page.problem.name)
        for page in agent.outbox.pages()
        if page.is_open
    )
    oldest = min((delivery.since for delivery in waiting), default=None)
    silences = agent.pager.silences().values()
    yield single("paging_configured", "1 if this agent has a PagerDuty routing key.", is_on)
    yield single("outbox_depth", "Events that PagerDuty has yet to accept.", len(waiting))
    yield single(
        "outbox_oldest_timestamp_seconds",
        "When the oldest of them fell due; 0 if there is none.",
        0 if oldest is None else agent.clocks.to_wall(oldest),
    )
    yield single(
        "outbox_oldest_age_seconds",
        "How long that one has waited. It is right even if the agent's clock is not.",
        0 if oldest is None else agent.clocks.steady() - oldest,
    )
    models = agent.models()
    not_open = (
        ((model, name), 0)
        for name in problems.CLASSES
        for model in ([""] if name in _OF_NO_MODEL else models)
        if (model, name) not in pages
    )
    text = "Problems that call for a page and are not silenced, with or without a routing key."
    yield labelled("pages_open", text, ["model", "class"], itertools.chain(pages.items(), not_open))
    attempts = counter("page_attempts", "Events offered to PagerDuty, by result.", ["result"])
    for result in (sender.SENT, sender.FAILED, sender.REJECTED):
        attempts.add_metric([result], agent.sender.attempts[result])
    yield attempts
    yield single("silences_active", "Silences in force.", len(silences))
    yield single(
        "silences_end_timestamp_seconds",
        "When the last of them ends; 0 if there is none.",
        max((silence.until for silence in silences), default=0),
    )
