"""All that three agent processes do with etcd, and what only an API server can do to them."""

import time

import pytest

from kvwatch.agent.fleet.kubernetes.layout import Layout
from tests.kubernetes.server import path
from tests.services.nodes import Node, eventually, start_all
from tests.services.test_fleet import *  # noqa: F403
from tests.services.test_fleet import QUICK, _fleet, cut_off, everywhere  # noqa: F401

LAYOUT = Layout("/kvwatch/default/")


@pytest.fixture(scope="module")
def store(server):
    server.empty()
    return server


def config_map(model):
    return LAYOUT.name(f"/kvwatch/default/shared/models/{model}")


def test_a_rotated_token_costs_no_latch_and_shows_nowhere(fleet):
    old = fleet.store.token_file.read_text()

    fleet.store.rotate_token()

    for node in fleet.nodes:
        node.disable(f"rotated-{node.name}").raise_for_status()
        everywhere(fleet.nodes, f"rotated-{node.name}", refused=True)
    shown = "".join(node.process.output() + node.get("/v1/status").text for node in fleet.nodes)
    assert old not in shown and fleet.store.token_file.read_text() not in shown


def test_each_disable_and_enable_is_one_event_on_the_models_config_map(fleet):
    (a, b, far), name = fleet.nodes, config_map("told")

    def told():
        events = (e for e in fleet.store.objects("events") if e["involvedObject"]["name"] == name)
        return sorted((e["reason"], e["type"], e["message"]) for e in events)

    a.disable("told")
    everywhere(fleet.nodes, "told", refused=True)
    b.enable("told").raise_for_status()
    everywhere(fleet.nodes, "told", refused=False)
    cut_off(fleet)
    far.disable("told")
    fleet.cable.is_cut = False

    eventually(lambda: len(told()) >= 3, "the Events")
    everywhere(fleet.nodes, "told", refused=True)
    assert told() == [
        ("ModelDisabled", "Warning", "told was disabled, by admin on a: a test"),
        ("ModelDisabled", "Warning", "told was disabled, by admin on far: a test"),
        ("ModelEnabled", "Normal", "told was enabled by force, by admin on b: mended"),
    ]
    # `kubectl describe` finds them by this.
    uid = fleet.store.admin.get(path(f"configmaps/{name}")).json()["metadata"]["uid"]
    subjects = (event["involvedObject"] for event in fleet.store.objects("events"))
    assert {subject["uid"] for subject in subjects if subject["name"] == name} == {uid}


@pytest.mark.parametrize(
    "damage",
    [None, {"metadata": {"labels": None}}, {"data": {"key": "another"}}, {"data": None}],
    ids=["deleted", "unlabelled", "renamed", "emptied"],
)
def test_a_config_map_that_someone_damages_clears_no_latch_and_is_mended(fleet, damage, request):
    model = request.node.callspec.id
    what = f"configmaps/{config_map(model)}"

    def held():
        found = fleet.store.admin.get(path(what)).json()
        return found.get("data"), found["metadata"].get("labels")

    fleet.nodes[0].disable(model)
    everywhere(fleet.nodes, model, refused=True)
    before = held()

    if damage:
        fleet.store.edit(what, damage)
    else:
        fleet.store.admin.delete(path(what)).raise_for_status()

    eventually(lambda: held() == before, "the agents to write it again")
    assert all(node.refuses(model) for node in fleet.nodes)


def test_questions_and_their_answers_leave_nothing_behind(fleet):
    fleet.nodes[0].find("asked")
    everywhere(fleet.nodes, "asked", refused=True)

    eventually(lambda: len(fleet.nodes[1].json("report", "asked")["answered"]) == 3, "answers")

    def leftovers():
        keys = (c["data"]["key"] for c in fleet.store.objects("configmaps", LAYOUT.everything))
        return [key for key in keys if "/answers/" in key or "/questions/" in key]

    eventually(lambda: not leftovers(), "them to be deleted")


def test_when_the_keeper_is_killed_another_ends_its_lease(server, stack, tmp_path):
    settings = {"deployment": "kept", "fleet": server.settings(**QUICK)}
    layout = Layout("/kvwatch/kept/")
    (first,) = start_all(stack, Node(tmp_path, "first", **settings))
    beat = path(f"configmaps/{layout.name('/kvwatch/kept/shared/keeper')}")
    eventually(lambda: server.admin.get(beat).is_success, "a keeper")
    (second,) = start_all(stack, Node(tmp_path, "second", **settings))

    def states():
        return {node["name"]: node["state"] for node in second.status()["fleet"]["nodes"]}

    eventually(lambda: states().get("first") == "live", "the two to meet")

    first.process.kill()

    eventually(lambda: states()["first"] == "lost", "the first to be lost")
    holders = [
        lease["spec"]["holderIdentity"] for lease in server.objects("leases", layout.everything)
    ]
    assert holders == ["second"]


def test_a_latch_outlives_every_pod_and_its_volume(server, stack, tmp_path):
    careful = server.settings(refuse_until_known=True, **QUICK)
    settings = {"deployment": "replaced", "fleet": careful}
    (old,) = start_all(stack, Node(tmp_path, "old", **settings))
    eventually(old.is_connected, "the first pod to join")
    old.post("/v1/mode", mode="enforce").raise_for_status()
    old.find("leaking")
    eventually(lambda: old.refuses("leaking") and old.model("leaking")["published"], "the latch")

    old.process.kill()
    time.sleep(QUICK["lease_s"])
    (new,) = start_all(stack, Node(tmp_path, "new", mode="observe", **settings))

    def has_joined():
        assert new.refuses("leaking")
        return not new.refuses("healthy")

    eventually(has_joined, "the new pod to join")
    assert (new.latches(), new.status()["mode"]) == ({"leaking"}, "enforce")
    # What hung on the dead pod's Lease goes, and the latch is not among it.
    layout = Layout("/kvwatch/replaced/")
    eventually(lambda: new.is_connected(), "its own Lease")
    eventually(
        lambda: len(server.objects("leases", layout.everything)) == 1, "the old Lease to end"
    )
    held = server.objects("configmaps", layout.everything)
    assert any(c["data"]["key"].endswith("/models/leaking") for c in held)
    assert not any("ownerReferences" in c["metadata"] for c in held)
