"""Each action against stand-ins, with the agent's clock in the test's hand."""

import json
import sys

import pytest

from kvwatch.core.findings import Kind
from tests.unit.agent.node import force, rank, tick
from tests.unit.agent.site import BYSTANDER, HOOK
from tests.unit.samples import MODEL, finding
from tests.unit.servers import ENGINES, ROUTER

WEBHOOK = {"name": "hook", "url": HOOK, "secret": {"env": "SIGNING_SECRET"}}


def states(agent):
    return {job.action: job.state for job in agent.actions.jobs()}


def disable(agent, model=MODEL):
    agent.switch.disable(model, "me", "a test")
    tick(agent)


@pytest.mark.parametrize("ranks", [0, 2])
def test_the_models_workers_stay_off_the_router_and_no_others_go(start, site, ranks):
    site.ranks = ranks
    agent = start(site, router=ROUTER)
    disable(agent)
    assert [worker["url"] for worker in site.workers.values()] == [BYSTANDER]

    site.register(url=ENGINES["decode"], worker_type="decode")
    tick(agent, 2)

    assert (site.listed(), states(agent)["router"]) == (set(), "pending")


def test_saved_workers_outlive_the_agent(start, site):
    disable(start(site, router=ROUTER))

    force(start(site, router=ROUTER))

    assert site.listed() == set(ENGINES.values())


def test_a_removal_that_is_only_accepted_pages_and_holds_up_no_other_action(start, site, pages):
    site.ignores_removals = True
    agent = start(site, router=ROUTER, switch={"webhooks": [WEBHOOK]})
    disable(agent)
    assert (states(agent)["router"], states(agent)["hook"]) == ("pending", "confirmed")
    assert pages.titles() == []

    tick(agent, 30)
    (title,) = pages.titles()
    assert "router could not take the model out" in title and "still lists" in title

    site.ignores_removals = False
    tick(agent, 5)
    assert (site.listed(), pages.titles()) == (set(), [])


def test_engines_confirm_only_when_every_rank_refuses(agent, folder):
    ranks = [rank(folder, rank=number) for number in (0, 1)]
    disable(agent)

    for reporter in ranks:
        assert states(agent)["engines"] == "pending"
        reporter.disabled = True
        reporter.flush()
        tick(agent, 5)
    assert states(agent)["engines"] == "confirmed"


@pytest.mark.parametrize(("is_expected", "state"), [(False, "skipped"), (True, "failed")])
def test_a_load_balancer_that_never_asks_fails_only_if_expected(start, folder, is_expected, state):
    rank(folder)
    agent = start(switch={"load_balancer": is_expected})
    disable(agent)
    tick(agent, 30)

    assert states(agent)["load_balancer"] == state


def test_a_webhook_is_repeated_under_one_id_and_told_of_the_enable_once(start, site):
    agent = start(site, switch={"webhooks": [WEBHOOK]})
    disable(agent)
    tick(agent, 59)
    tick(agent, 1)
    force(agent)
    tick(agent, 600)

    first, repeat, last = (json.loads(request.content) for request in site.notices)
    assert first == repeat
    assert (first["event"], first["reason"], last["event"]) == ("disable", "a test", "enable")


def test_taking_one_node_out_spares_actions_that_are_for_the_whole_model(start, site, pages):
    own = WEBHOOK | {"name": "own", "scope": "node"}
    agent = start(site, switch={"webhooks": [WEBHOOK, own]})
    for prompt in "abc":
        agent.intake.report(finding(Kind.CHECKSUM_MISMATCH, prompt_key=prompt))
    tick(agent)

    assert [json.loads(request.content)["scope"] for request in site.notices] == ["node"]
    assert pages.classes() == ["checksum_mismatch", "node_removed"]


def test_a_command_gets_the_name_as_one_word_and_none_of_the_secrets(start, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "key=secret")
    model, out = "a b; $(x) `y`", tmp_path / "out"
    script = (
        "import json, os, sys; json.dump([sys.argv[2:], dict(os.environ)], open(sys.argv[1], 'w'))"
    )
    command = [sys.executable, "-SI", "-c", script, str(out), "{model}"]
    agent = start(switch={"commands": [{"name": "own", "disable": command}]})

    disable(agent, model)
    disable(agent, "--option")

    arguments, env = json.loads(out.read_text())
    assert (arguments, env["KVWATCH_MODEL"]) == ([model], model)
    assert not {"ROUTING_KEY", "SIGNING_SECRET", "KVWATCH_DIR"} & env.keys()
    assert "OTEL_EXPORTER_OTLP_HEADERS" not in env
    assert "taken for an option" in agent.actions.jobs("--option")[-1].detail


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ({"disable": ["false"]}, "false exited with status 1"),
        ({"disable": ["true"], "check": ["false"]}, "false exited with status 1"),
        ({"disable": ["sleep", "9"], "timeout_s": 0.01}, "sleep ran for over 0.01 s"),
    ],
)
def test_a_command_that_fails_is_not_confirmed(start, command, cause):
    agent = start(switch={"commands": [{"name": "own"} | command]})
    disable(agent)

    assert (agent.actions.jobs()[-1].state, agent.actions.jobs()[-1].detail) == ("pending", cause)


def test_a_rehearsal_finds_what_would_fail_and_takes_nothing_out(start, site):
    site.broken[HOOK] = 403
    agent = start(site, router=ROUTER, switch={"webhooks": [WEBHOOK]})

    steps = {s["step"]: s for s in agent.drill.answer({"model": MODEL, "id": "1"})["steps"]}

    assert "would give up 2 workers" in steps["router"]["detail"]
    assert (steps["hook"]["state"], steps["hook"]["detail"]) == ("failed", "127.0.0.1 answered 403")
    assert (site.listed(), agent.switch.is_disabled(MODEL)) == (set(ENGINES.values()), False)
