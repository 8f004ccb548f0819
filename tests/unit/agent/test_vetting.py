import pytest
from fastapi.testclient import TestClient

from kvwatch.agent.checks.preflight import NEW_FOR_S, PreflightMonitor
from kvwatch.agent.config.schema import Config, LiveConfig
from kvwatch.agent.inventory.discovery import Discovery
from kvwatch.agent.model.state import StateCell
from kvwatch.core import records
from kvwatch.core.control import Mode
from kvwatch.core.reports import Counters
from kvwatch.engines.model import Survey
from tests.unit.agent.node import latched, stored
from tests.unit.preflight.engines import CONTEXT, engine, report
from tests.unit.samples import MODEL
from tests.unit.servers import ENGINE_KEY, ENGINES, ROUTER, Deployment

UNUSED = Counters(handoffs={"fake": 2})


def publish(agent, role="prefill", **changes):
    rank = report(role, **changes)
    agent.folder.report(rank.facts.engine, rank.facts.rank).write_bytes(records.encode(rank))
    agent.monitor.step()


def readiness(agent, query=""):
    response = TestClient(agent.api()).get(f"/readyz/{MODEL}{query}")
    return response.status_code, response.json()["state"]


def test_a_new_engine_with_a_short_pool_is_held_back_paged_for_once_and_exported(
    agent, api, folder
):
    for _ in range(3):
        publish(agent, pool=681_280, counters=UNUSED)

    assert readiness(agent) == readiness(agent, "?port=1") == (503, "held")
    assert readiness(agent, "?port=2") == (200, "serving")
    assert api.get("/readyz/another-model").status_code == 200
    assert latched(folder) == set()
    (finding,) = stored(agent)
    assert (finding["kind"], finding["action"]) == ("unsafe_config", "page")
    assert finding["counts"] == {"pool_tokens": 681_280, "context_length": CONTEXT}
    assert api.get("/v1/status").json()["models"][0]["held_engines"] == ["prefill:1"]
    assert "fewer than the context length" in api.get("/").text
    labels = f'engine="prefill:1",model="{MODEL}"'
    metrics = api.get("/metrics").text
    assert f'kvwatch_engine_held{{{labels},role="prefill"}} 1.0' in metrics
    assert f'kvwatch_preflight{{check="pool",{labels},result="fail",role="prefill"}} 1.0' in metrics


def test_a_sound_engine_raises_nothing(agent):
    publish(agent, counters=UNUSED)

    assert (readiness(agent), stored(agent)) == ((200, "serving"), [])


@pytest.mark.parametrize("fault", [{"pool": 9000}, {"version": "0.5.19", "counters": UNUSED}])
def test_an_engine_that_is_in_use_or_fails_another_check_is_only_reported(agent, fault):
    publish(agent, **fault)

    assert readiness(agent) == (200, "serving")
    assert [finding["kind"] for finding in stored(agent)] == ["unsafe_config"]


def test_a_hold_outlives_the_agent_and_stray_traffic_and_ends_with_a_mended_restart(start):
    publish(start(), pool=9000, counters=UNUSED)

    agent = start()
    publish(agent, pool=9000)
    assert readiness(agent) == (503, "held")
    assert len(stored(agent)) == 1

    publish(agent, started=2, counters=UNUSED)
    assert readiness(agent) == (200, "serving")


def test_observe_mode_admits_an_engine_for_as_long_as_it_runs(start):
    agent = start(mode="observe")
    publish(agent, pool=9000, counters=UNUSED)
    assert readiness(agent) == (200, "serving")

    agent.settings.set_mode(Mode.ENFORCE, "test")
    agent.monitor.step()
    assert readiness(agent) == (200, "serving")

    publish(agent, pool=9000, counters=UNUSED, started=2)
    assert readiness(agent) == (503, "held")
    assert len(stored(agent)) == 2


def test_a_declared_backport_is_honoured(start):
    agent = start(preflight={"backports": ["over-length"]})

    publish(agent, version="0.5.19")

    assert stored(agent) == []


@pytest.mark.parametrize(("peer_seen_after_s", "held"), [(5, True), (NEW_FOR_S + 1, False)])
def test_of_two_unequal_limits_only_the_newcomer_is_held(agent, clock, peer_seen_after_s, held):
    preflight = PreflightMonitor(agent.config, agent.db, agent.reader.inventory.mode_of, clock)
    here = [report("decode", context=CONTEXT + 1, counters=UNUSED)]
    preflight.step(Survey(), here)

    clock.now += peer_seen_after_s
    preflight.step(Survey([engine("prefill")]), here)
    assert bool(preflight.held) is held

    clock.now += 1000
    preflight.step(Survey([], {"prefill:1": "down"}), here)
    assert bool(preflight.held) is held

    preflight.step(Survey([engine("prefill", context=CONTEXT + 1)]), here)
    assert preflight.held == []


@pytest.mark.parametrize(("appears_later", "state"), [(True, "held"), (False, "serving")])
def test_an_engine_without_hooks_is_new_if_the_agent_saw_it_appear(
    start, folder, appears_later, state
):
    deployment = Deployment()
    deployment.down |= {ENGINES["prefill"]} if appears_later else set()
    agent = start(deployment, engines=list(ENGINES.values()))
    agent.monitor.step()

    for _ in range(2):
        agent.discovery.refresh()
        agent.monitor.step()
        deployment.down.clear()

    assert readiness(agent)[1] == state
    assert "pool: the prefill pool holds 768 tokens" in repr(stored(agent))
    files = [path for path in folder.root.rglob("*") if path.is_file()]
    assert not any(ENGINE_KEY.encode() in path.read_bytes() for path in files)


def test_a_bad_pod_elsewhere_does_not_hold_this_one_back(agent):
    for engines in ([], [engine("prefill", pool=9000, counters=UNUSED)]):
        findings = agent.reader.preflight.step(Survey(engines), [report("decode", counters=UNUSED)])

    assert [finding.engine for finding in findings] == ["prefill:1"] * 2
    assert agent.reader.preflight.held == []


@pytest.mark.parametrize("down", [ROUTER, ENGINES["decode"]])
def test_an_engine_that_comes_up_is_seen_within_a_second(agent, clock, down):
    deployment = Deployment()
    deployment.down.add(down)
    config = LiveConfig(lambda: Config(router=ROUTER))
    discovery = Discovery(config, deployment.client(), StateCell(agent.switch.state), clock)
    discovery.step()
    assert list(discovery.survey.unreadable) == [down]

    deployment.down.clear()
    clock.now += 1
    discovery.step()

    assert (len(discovery.survey.engines), discovery.survey.unreadable) == (2, {})
