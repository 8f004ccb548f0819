"""What the commands that change something send, and what they tell their user."""

import time

import httpx
import pytest

from kvwatch.agent.status import document
from kvwatch.cli.agent_client import AgentClient
from tests.unit.agent.node import disk_error, latched, rank
from tests.unit.samples import MODEL


@pytest.fixture(autouse=True)
def _commands_reach_the_agent(api, agent, folder, monkeypatch):
    rank(folder)
    agent.monitor.step()

    def send(_client, method, path, _timeout_s=None, **options):
        answer = api.request(method, path, **options)
        return httpx.Response(answer.status_code, content=answer.content)

    monkeypatch.setattr(AgentClient, "_send", send)


def test_a_disable_of_a_near_match_exits_1_and_a_forced_one_is_not_called_disabled(kvwatch, folder):
    slip = MODEL.swapcase()
    code, out, err = kvwatch("disable", slip, "--reason", "it leaks")
    assert (code, out, latched(folder)) == (1, "", set())
    assert f"did you mean {MODEL}?" in err

    code, out, err = kvwatch("disable", slip, "--reason", "it leaks", "--force")
    assert (code, out, latched(folder)) == (0, f"The name {slip} is latched.\n", {slip})
    assert "nothing known serves" in err


def test_an_enable_clears_only_the_disables_that_its_sender_saw(api, agent, bearer, folder):
    def enable(seen):
        body = {"reason": "mended", "force": True, "seen": seen}
        return api.post(f"/v1/models/{MODEL}/enable", json=body, headers=bearer())

    agent.switch.disable(MODEL, "me", "maintenance")
    earlier = agent.switch.state.model(MODEL).fingerprint
    agent.switch.disable(MODEL, "kvwatch", "a leak")

    refused = enable(earlier)
    assert (refused.status_code, latched(folder)) == (409, {MODEL})
    assert enable(agent.switch.state.model(MODEL).fingerprint).status_code == 200
    assert latched(folder) == set()


def test_the_command_does_not_clear_a_leak_that_came_after_it_read_the_status(
    kvwatch, agent, folder, monkeypatch
):
    describe = document.describe

    def then_a_leak(*seen):
        found = describe(*seen)
        agent.switch.disable(MODEL, "kvwatch", "a leak")
        return found

    agent.switch.disable(MODEL, "me", "maintenance")
    monkeypatch.setattr(document, "describe", then_a_leak)

    code, _, err = kvwatch("enable", MODEL, "--reason", "mended", "--force")

    assert (code, "since you looked" in err, latched(folder)) == (1, True, {MODEL})


def test_the_mode_is_shown_with_the_models_and_nodes_that_differ(kvwatch, monkeypatch):
    nodes = [
        {"name": "a", "state": "live", "mode": "observe"},
        {"name": "b", "state": "live", "mode": "block"},
        {"name": "gone", "state": "left", "mode": "enforce"},
    ]
    models = [{"name": "same", "mode": "observe"}, {"name": "strict", "mode": "enforce"}]
    answer = {"mode": "observe", "models": models, "fleet": {"nodes": nodes}}
    monkeypatch.setattr(document, "describe", lambda *_: answer)

    assert kvwatch("mode")[1].splitlines() == [
        "observe",
        "The model strict is in enforce mode.",
        "The node b is in block mode.",
    ]
    assert '"strict": "enforce"' in kvwatch("mode", "--json")[1]


@pytest.mark.parametrize("command", [("mode", "block"), ("silence", "1h", "--reason", "new racks")])
def test_a_change_that_holds_on_a_full_disk_succeeds_with_a_warning(
    kvwatch, agent, monkeypatch, command
):
    before = agent.switch.state.settings
    monkeypatch.setattr(agent.db, "save_state", disk_error)

    code, _, err = kvwatch(*command)

    assert (code, agent.switch.state.settings != before) == (0, True)
    assert "Warning: the change holds" in err


@pytest.mark.parametrize(("obeys", "said"), [(True, "is now disabled."), (False, "still serve")])
def test_a_disable_is_called_done_only_once_the_ranks_refuse(
    kvwatch, agent, folder, monkeypatch, obeys, said
):
    def report(_seconds):
        reporter.disabled = obeys
        reporter.flush()
        agent.monitor.step()

    reporter = rank(folder)
    monkeypatch.setattr(time, "sleep", report)

    code, out, _ = kvwatch("disable", MODEL, "--reason", "it leaks")

    assert (code, said in out) == (0, True)
