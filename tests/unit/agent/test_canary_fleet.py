"""Every engine that serves is probed by one agent, or is reported overdue."""

import json
import time

import pytest

from kvwatch.agent.fleet.base import Answers
from kvwatch.canary import keys
from kvwatch.core import records
from kvwatch.core.reports import Shutdown
from tests.unit.agent.pods import OWN_ENGINE, ROUTER, Cluster
from tests.unit.samples import MODEL

# An engine that gets no round is overdue after 48 minutes.
HOUR = 3600
ROUTED = {"router": ROUTER, "switch": {"routers": []}}
NO_ADDRESS = {"engines": []}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, monkeypatch)
    yield cluster
    for pod in cluster.pods:
        pod.stop()


def holder(cluster):
    name = cluster.pods[-1].agent.fleet.canary.runner(MODEL)
    return next(pod for pod in cluster.pods if pod.name == name)


def steady(cluster):
    cluster.run(1200)
    cluster.probers()
    cluster.run(HOUR)
    return cluster.probers()


@pytest.mark.parametrize("known", [{}, {"hooked": True, **NO_ADDRESS}])
def test_each_agent_probes_the_engine_that_only_it_knows(cluster, known):
    cluster.add(**known), cluster.add(**known)

    assert steady(cluster) == [{"pod-0"}, {"pod-1"}]
    assert [pod.agent.canary.runner(MODEL) for pod in cluster.pods] == ["pod-0", "pod-1"]
    assert cluster.overdue() == []


def test_agents_that_know_the_same_engines_leave_them_to_one(cluster):
    for _ in range(3):
        cluster.add(**ROUTED)

    cluster.run(HOUR)

    assert cluster.probers() == [{holder(cluster).name}] * 3
    assert cluster.overdue() == []


@pytest.mark.parametrize("known", [{}, {"hooked": True, **NO_ADDRESS}])
def test_prefill_and_decode_on_two_nodes_are_paired_without_a_router(cluster, known):
    prefill, _ = cluster.add("prefill", **known), cluster.add("decode", **known)

    assert steady(cluster) == [{holder(cluster).name}] * 2
    assert {body["bootstrap_host"] for *_, body in cluster.toy.requests} == {prefill.address}
    assert cluster.overdue() == []


def test_nodes_that_cannot_reach_each_other_are_overdue(cluster):
    for role in ("prefill", "decode"):
        cluster.add(role).is_open = False

    cluster.run(HOUR)

    assert all(f"{pod.name}:30000" in pod.overdue()[0] for pod in cluster.pods)


def test_a_removed_node_hands_the_others_on_and_is_not_probed(cluster):
    removed, _ = cluster.add(hooked=True, **ROUTED), cluster.add(hooked=True, **ROUTED)
    cluster.run(600)
    assert holder(cluster) is removed

    removed.agent.switch.disable(MODEL, "me", "a test", scope="node", engines=["pod-0:30000"])

    assert steady(cluster) == [set(), {"pod-1"}]
    assert cluster.overdue() == []


def test_a_removed_node_goes_on_probing_an_engine_that_has_no_agent(cluster):
    removed, bare = cluster.add(hooked=True, **ROUTED), cluster.add()
    bare.stop()

    removed.agent.switch.disable(MODEL, "me", "a test", scope="node", engines=["pod-0:30000"])

    assert steady(cluster) == [set(), {"pod-0"}]


def test_an_agent_with_nothing_to_probe_keeps_no_other_from_it(cluster):
    cluster.add("prefill").is_open = False
    cluster.add()

    assert steady(cluster) == [set(), {"pod-1"}]
    assert "pod-0:30000" in cluster.overdue()[0]


def test_a_disabled_model_is_neither_probed_nor_overdue(cluster):
    first, _ = cluster.add(), cluster.add()
    first.agent.switch.disable(MODEL, "me", "a test")

    assert steady(cluster) == [set(), set()]
    assert cluster.overdue() == []


@pytest.mark.parametrize("is_open", [True, False])
def test_the_engine_of_a_lost_agent_is_probed_by_another_or_is_overdue(cluster, is_open):
    _, lost = cluster.add(), cluster.add()
    cluster.run(600)

    lost.stop()
    lost.is_open = is_open

    assert steady(cluster)[1] == ({"pod-0"} if is_open else set())
    assert any("pod-1:30000" in detail for detail in cluster.overdue()) != is_open


def test_an_agent_that_is_cut_off_leaves_its_lanes_to_the_others_and_says_so(cluster):
    cut, other = cluster.add(**ROUTED), cluster.add(**ROUTED)
    cluster.run(600)

    cut.link.is_cut = True
    cut.lose_lease()

    assert steady(cluster) == [{"pod-1"}] * 2
    assert "without etcd" in cut.overdue()[0]
    assert other.overdue() == []


def test_a_holder_whose_rounds_hang_is_reported_by_itself_and_by_the_others(cluster):
    hung, other = cluster.add(**ROUTED), cluster.add(**ROUTED)
    cluster.run(900)

    hung.agent.canary.step = hung.agent.monitor.step
    cluster.run(HOUR)

    assert "has run none" in hung.overdue()[0]
    assert "has run none" in other.overdue()[0]


def test_restarts_of_the_agents_and_the_engines_do_not_put_off_the_deadline(cluster):
    for role in ("prefill", "decode"):
        cluster.add(role).is_open = False

    for _ in range(12):
        cluster.run(300)
        for pod in cluster.pods:
            pod.run += 1
            pod.start()

    assert all(pod.overdue() for pod in cluster.pods)


def test_an_agent_that_takes_over_does_not_repeat_the_long_rounds(cluster):
    first, second = cluster.add(**ROUTED), cluster.add(**ROUTED)
    cluster.run(1200)

    first.stop()
    cluster.run(HOUR)

    assert {finished.size.value for finished in second.agent.canary.history} == {"short"}
    assert cluster.overdue() == []


def test_a_node_whose_canary_is_off_is_neither_probed_nor_overdue(cluster):
    cluster.add()
    cluster.add("decode", hooked=True, engines=[OWN_ENGINE], canary={"enabled": False})

    assert steady(cluster) == [{"pod-0"}, set()]
    assert cluster.overdue() == []


def test_an_earlier_releases_agent_keeps_its_own_engine_and_no_other(cluster):
    earlier, _ = cluster.add(), cluster.add()
    earlier.tells = False
    cluster.run(300)

    assert earlier.agent.fleet.canary.claim(MODEL)
    assert steady(cluster) == [set(), {"pod-1"}]
    assert cluster.overdue() == []


def test_the_engines_that_an_earlier_releases_holder_names_are_left_to_it(cluster):
    both = {"engines": [f"http://192.0.2.{number}:30000" for number in (1, 2)]}
    earlier, _ = cluster.add(**both), cluster.add(**both)
    earlier.tells = False
    cluster.sync()
    assert earlier.agent.fleet.canary.claim(MODEL)

    assert steady(cluster) == [set(), set()]
    assert cluster.overdue() == []


def test_an_earlier_releases_agent_loses_the_claim_to_one_with_a_router(cluster):
    earlier = cluster.add(**ROUTED)
    earlier.tells = False
    cluster.run(300)
    assert earlier.agent.fleet.canary.claim(MODEL)

    cluster.add(**ROUTED)

    assert steady(cluster) == [{"pod-1"}] * 2
    assert not earlier.agent.fleet.canary.claim(MODEL)
    assert cluster.overdue() == []


def test_a_listed_engine_that_cannot_be_read_is_overdue(cluster):
    _, bare = cluster.add(**ROUTED), cluster.add()
    bare.stop()
    bare.is_open = False

    cluster.run(HOUR)

    assert bare.address in cluster.overdue()[0]


@pytest.mark.parametrize("has_answered", [True, False])
def test_a_stopped_engine_that_the_router_lists_as_unhealthy_is_not_overdue(cluster, has_answered):
    _, gone = cluster.add(**ROUTED), cluster.add()
    gone.stop()
    if has_answered:
        cluster.run(600)

    gone.is_open = gone.is_healthy = False
    cluster.run(HOUR)

    assert cluster.overdue() == []


def test_a_lost_node_that_the_router_has_dropped_is_not_overdue(cluster):
    _, lost = cluster.add(hooked=True, **ROUTED), cluster.add(hooked=True, **ROUTED)
    cluster.run(600)

    lost.stop()
    lost.role = None
    cluster.run(HOUR)

    assert cluster.overdue() == []


@pytest.mark.parametrize("says_so", [True, False])
def test_a_named_engine_that_stops_is_overdue_unless_it_shut_down(cluster, says_so):
    pod = cluster.add(hooked=True, engines=[OWN_ENGINE])
    cluster.run(600)

    if says_so:
        word = records.encode(Shutdown("pod-0:30000", time.time() + 1))
        pod.folder.shutdown("pod-0:30000").write_bytes(word)
    pod.step()
    pod.role = pod.hooks = None
    cluster.run(2 * HOUR)

    assert bool(cluster.overdue()) != says_so


@pytest.mark.parametrize(("role", "answers"), [("unified", False), ("decode", True)])
def test_a_lone_agent_with_no_address_and_no_way_to_probe_is_idle(cluster, role, answers):
    pod = cluster.add(role, hooked=True, fleet=None)
    pod.role = role if answers else None

    cluster.run(HOUR)

    assert "--router" in pod.agent.canary.idle_because
    assert cluster.overdue() == []


def test_a_lone_agent_with_no_address_misses_an_engine_that_it_has_probed(cluster):
    pod = cluster.add(hooked=True, fleet=None)
    cluster.run(1200)

    pod.role = None
    cluster.run(HOUR)

    assert "pod-0:30000" in cluster.overdue()[0]


def test_a_named_engine_that_is_still_loading_is_not_overdue(cluster):
    cluster.add(None)

    cluster.run(HOUR)

    assert cluster.overdue() == []


def test_a_reload_that_adds_an_engine_starts_the_canary(cluster):
    pod = cluster.add(**NO_ADDRESS)
    cluster.run(300)
    pod.agent.config.read = lambda: pod.agent.config.current.model_copy(
        update={"engines": [OWN_ENGINE]}
    )

    pod.agent.settings.reload()
    cluster.run(300)

    assert (cluster.probers(), pod.agent.canary.idle_because) == ([{"pod-0"}], None)


def enable(cluster, pod):
    pod.agent.switch.disable(MODEL, "me", "a test")
    cluster.sync()
    pod.agent.fleet.ask = lambda *_: Answers()
    with pod.inside() as agent:
        agent.actions.settle = lambda *_: None
        result = agent.reader.enable.enable(MODEL, "me", "mended", forced=False)
    cluster.sync()
    return result


@pytest.mark.parametrize("roles", [("unified", "unified"), ("prefill", "decode")])
def test_an_enable_verifies_and_restores_the_engine_of_every_pod(cluster, roles):
    first, _ = (cluster.add(role) for role in roles)
    cluster.run(300)

    result = enable(cluster, first)

    assert result.kept_out == {}
    assert [pod.flushes for pod in cluster.pods] == [1, 1]
    assert not any(pod.agent.switch.is_disabled(MODEL) for pod in cluster.pods)
    assert all(body["bootstrap_host"] == first.address for *_, body in cluster.toy.requests)


def test_another_engine_at_a_nodes_address_does_not_pass_for_its_own(cluster):
    first, moved, stranger = cluster.add(), cluster.add(), cluster.add()
    stranger.stop()
    cluster.run(300)

    moved.is_open, stranger.address = False, moved.address
    result = enable(cluster, first)

    assert list(result.kept_out) == ["pod-1:30000"]
    assert moved.agent.switch.is_disabled(MODEL)
    assert (stranger.flushes, stranger.probed_by) == (0, [])


def key_of(pod):
    return json.loads(pod.folder.canary_key.read_bytes())["hex"]


def test_agents_that_were_given_no_key_agree_on_one_and_keep_it_without_etcd(cluster):
    first, second = cluster.add(), cluster.add()
    cluster.run(HOUR)
    agreed = key_of(first)

    second.link.is_cut = True
    second.start()

    assert key_of(second) == agreed
    assert cluster.overdue() == []


def test_a_given_key_stays_out_of_etcd_and_one_that_differs_is_reported(cluster, tmp_path):
    file = tmp_path / "key"
    file.write_text("k" * keys.SHORTEST)
    given, _ = cluster.add(engines=[OWN_ENGINE], canary={"key_file": file}), cluster.add()

    cluster.run(HOUR)

    assert "key differs from that of pod-1" in given.overdue()[0]
    assert not any(key_of(given).encode() in e.value for e in cluster.etcd.entries.values())


@pytest.mark.parametrize(("abort_race", "waits"), [(True, [32]), (False, [])])
def test_an_enable_does_not_flush_right_after_the_canarys_own_aborts(
    cluster, monkeypatch, abort_race, waits
):
    settings = {"engines": [OWN_ENGINE], "canary": {"abort_race": abort_race}}
    prefill, decode = (cluster.add(role, **settings) for role in ("prefill", "decode"))
    prefill.version = decode.version = "0.5.22"
    prefill.agent.switch.disable(MODEL, "me", "long before the enable")
    cluster.run(600)
    slept = []
    monkeypatch.setattr(time, "sleep", lambda s: decode.flushes or slept.append(round(s)))

    with prefill.inside() as agent:
        agent.fleet.ask, agent.actions.settle = lambda *_: Answers(), lambda *_: None
        agent.reader.enable.enable(MODEL, "me", "mended", forced=False)

    assert (slept, decode.flushes) == (waits, 1)
