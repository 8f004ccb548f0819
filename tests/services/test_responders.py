"""A responder's note reaches agent processes, and the reply reaches the stand-in for PagerDuty."""

import pytest

from kvwatch.core.findings import Kind
from tests.services.etcd import Cluster
from tests.services.monitoring import Alertmanager, Prometheus
from tests.services.nodes import Node, eventually, start_all
from tests.services.test_paging import SECRET, deliver, note

MODEL = "Org/GLM-5.3"
SIGNED = {"webhook_secret": {"env": "SIGNING"}}
ENV = {"SIGNING": SECRET}


@pytest.fixture
def store(tmp_path, stack):
    return stack.enter_context(Cluster(tmp_path / "etcd"))


def test_a_note_on_an_incident_that_alertmanager_opened_disables_its_model(
    tmp_path, stack, pagerduty
):
    """With no routing key, the agent leaves paging to the shipped rules and routes."""
    settings = {"url": pagerduty.url} | SIGNED
    (node,) = start_all(stack, Node(tmp_path, "a", env=ENV, pagerduty=settings))
    alertmanager = stack.enter_context(Alertmanager(tmp_path / "am", pagerduty, node.url, "unused"))
    stack.enter_context(Prometheus(tmp_path / "prom", [node], alertmanager))
    node.post("/v1/mode", mode="observe").raise_for_status()
    node.find(MODEL)
    eventually(lambda: pagerduty.about(MODEL), "Alertmanager's page")
    (incident,) = pagerduty.about(MODEL)
    assert not node.refuses(MODEL)

    answer = deliver(node, note(incident.payload["summary"], content="kvwatch disable now"))

    assert (answer.json()["disabled"], node.latches()) == ([MODEL], {MODEL})


def test_a_note_that_reaches_two_nodes_has_one_reply_which_a_second_try_resolves(
    tmp_path, stack, pagerduty, store
):
    settings = {"fleet": store.settings(), "pagerduty": pagerduty.settings(**SIGNED)}
    a, b = start_all(stack, *(Node(tmp_path, name, env=ENV, **settings) for name in "ab"))
    a.find(MODEL, Kind.DOUBLE_FREE)
    eventually(
        lambda: any(node["incidents"] for node in b.status()["fleet"]["nodes"]), "b to hear of it"
    )

    for node in (a, b, a):
        assert deliver(node, note("Slow answers")).json()["disabled"] == []
    eventually(lambda: pagerduty.about(None, "disable_failed"), "the reply")
    eventually(lambda: not any(n.status()["paging"]["waiting"] for n in (a, b)), "both to send it")
    (failed,) = pagerduty.about(None, "disable_failed")
    assert "NOTHING was disabled" in failed.payload["summary"]

    again = note("Slow answers", number="02", content=f"kvwatch disable {MODEL}")
    assert deliver(b, again).json()["disabled"] == [MODEL]

    eventually(lambda: pagerduty.about(MODEL, "reply") and not failed.is_open, "its end")
    kinds = sorted(incident.payload["class"] for incident in pagerduty.incidents)
    assert kinds == ["disable_failed", "double_free", "reply"]
    assert a.refuses(MODEL)
