"""Agents do what fleet.pml says."""

import collections
import itertools
import os

import pytest

from kvwatch.agent.fleet.etcd_fleet import EtcdFleet
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.storage.database import Database
from kvwatch.agent.switch import switch
from kvwatch.agent.workflows import enable
from spec.fleet import DEFAULTS
from tests.spec.agents import Agents, Copy
from tests.spec.replay import DriftError, replay

RUNS = int(os.environ.get("SIMULATIONS", "20"))
_STATEMENTS = 1200
# Enough for a script, and a little of what may follow it.
_SCRIPTED_STATEMENTS = 500


@pytest.fixture
def run(tmp_path):
    """Replays a trace, heals the fleet, and returns whether each enable went through."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def run(trace):
        with Agents(next(folders), trace.settings["nodes"]) as agents:
            replay(trace, agents)
            agents.heal()
            *nodes, in_etcd = agents.observe()
            agreed = Copy(in_etcd.live_trips, in_etcd.marks, latched=bool(in_etcd.live_trips))
            if any(node != agreed for node in nodes):
                raise DriftError(f"after {trace}, and healed: {nodes}, but {in_etcd} in etcd")
            return agents.commits

    return run


@pytest.fixture(scope="module")
def mended(fleet):
    """Each counterexample's events, on the model with nothing taken away. By the flaw's name."""

    def mend(trace):
        # Nothing later may cover up what the script did.
        count = collections.Counter(event.name for event in trace.events)
        sound = {"flaw": "NONE", "claims": "LATCHED|AGREED|GROWING"}
        spent = {f"{event}s": count[event] for event in ("hit", "restart", "restore")}
        settings = {**trace.settings, **sound, **spent, "enables": count["begin"]}
        return fleet.model.simulate(settings, 1, _SCRIPTED_STATEMENTS, trace.events)

    return {
        result.case.settings["flaw"]: mend(search.counterexample)
        for result in fleet.results
        for _, search in result.searches
        if search.counterexample
    }


def test_what_breaks_a_weakened_fleet_does_not_break_the_agents(mended, run):
    commits = {flaw: run(trace) for flaw, trace in mended.items()}

    assert commits["CLEARS_ALL"][0] is False
    assert commits["LEAVES_NO_MARKS"][0] is True


def test_random_runs_agree_at_every_event(fleet, run):
    settings = {**DEFAULTS, "nodes": 3, "hits": 3, "enables": 3}
    traces = [fleet.model.simulate(settings, seed, _STATEMENTS) for seed in range(1, RUNS + 1)]

    commits = [went_through for trace in traces for went_through in run(trace)]

    assert set(commits) == {True, False}
    assert {"restart", "restore"} <= {event.name for trace in traces for event in trace.events}


def _clear_all(monkeypatch):
    enabled = ModelState.enabled
    monkeypatch.setattr(enable, "_unless_overtaken", lambda *_: None)
    monkeypatch.setattr(ModelState, "enabled", lambda now, _, enable: enabled(now, now, enable))


def _keep_the_origin(monkeypatch):
    start = switch.Switch.__init__

    def started(self, *arguments, **named):
        start(self, *arguments, **named)
        self._run = self.node.id

    monkeypatch.setattr(switch.Switch, "__init__", started)


def _forget(monkeypatch):
    monkeypatch.setattr(Database, "state", lambda _: None)
    monkeypatch.setattr(switch.ControlFile, "read", lambda _: switch.Control())


def _publish_nothing_again(monkeypatch):
    published, has_published = set(), EtcdFleet.has_published

    def once(self, model):
        state = (id(self), self._switch.state.model(model).encode())
        is_old = state in published
        published.add(state)
        return is_old or has_published(self, model)

    monkeypatch.setattr(EtcdFleet, "has_published", once)


@pytest.mark.parametrize(
    ("flaw", "mutate"),
    [
        ("CLEARS_ALL", _clear_all),
        ("KEEPS_ORIGIN", _keep_the_origin),
        ("FORGETS", _forget),
        ("PUBLISHES_ONCE", _publish_nothing_again),
    ],
)
def test_the_replay_notices_the_same_flaw_in_the_code(mended, run, monkeypatch, flaw, mutate):
    mutate(monkeypatch)

    with pytest.raises(DriftError):
        run(mended[flaw])
