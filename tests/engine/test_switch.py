import httpx
import pytest

from kvwatch.lab import customers
from kvwatch.lab.cluster import MODEL, ROLES
from kvwatch.lab.process import wait_until
from tests.engine import traffic
from tests.engine.setups import DISAGGREGATED


def disable(deployment, role):
    deployment.agents[role].command("disable", MODEL, "--reason", "test")
    deployment.agents[role].wait_for_ranks(disabled=True)


@pytest.mark.setups(*DISAGGREGATED, "pp2")
@pytest.mark.parametrize("role", ROLES)
def test_a_disabled_node_refuses_with_503_stays_healthy_and_comes_back(deployment, role):
    url = deployment.lab.url(role)
    disable(deployment, role)

    for stream in (False, True):
        assert customers.complete(url, "Hello", stream=stream).status == 503
    # Were the other node left waiting for this one, the router would hang for five minutes.
    assert customers.complete(deployment.router, "Hello", timeout_s=60).status >= 500
    assert httpx.get(f"{url}/health", timeout=60, trust_env=False).status_code == 200

    deployment.agents[role].command("enable", MODEL, "--reason", "test", "--force")
    deployment.agents[role].wait_for_ranks(disabled=False)
    assert customers.complete(deployment.router, "Hello", 2).status == 200
    assert deployment.findings() == []


def test_disabling_decode_ends_a_running_stream(deployment):
    request = traffic.generation(1500, text="Once upon a time", stream=True)
    url = f"{deployment.router}/generate"
    with httpx.stream("POST", url, json=request, timeout=120, trust_env=False) as response:
        frames = traffic.frames(response)
        next(frames)
        disable(deployment, "decode")
        last = list(frames)[-1]["meta_info"]

    assert (last["finish_reason"]["type"], last["finish_reason"]["status_code"]) == ("abort", 503)
    assert last["completion_tokens"] < 1500


def test_disabling_prefill_ends_the_requests_that_it_holds(deployment):
    """With no decode half, this request would wait on prefill for five minutes."""
    pairing = {"bootstrap_host": "127.0.0.1", "bootstrap_room": 3000}
    request = traffic.generation(text="Hello", stream=True, **pairing)
    url = f"{deployment.lab.url('prefill')}/generate"
    with httpx.stream("POST", url, json=request, timeout=60, trust_env=False) as response:
        assert response.status_code == 200
        disable(deployment, "prefill")
        frames = list(traffic.frames(response))

    assert [(f["text"], f["meta_info"]["finish_reason"]["type"]) for f in frames] == [("", "abort")]


@pytest.mark.setups("0.5.19")
def test_protection_outlives_the_agent_and_the_latch_outlives_both(deployment):
    agent = deployment.decode
    customers.share_secret(deployment.router)
    agent.process.kill()
    try:
        reply = customers.complete(deployment.router, customers.LONG_PROMPT)
        assert (reply.status, reply.text) == (500, None)
        wait_until(lambda: list((agent.shared / "spool").glob("*.json")), "a spooled finding", 30)
    finally:
        agent.start()

    finding = deployment.findings()[0]
    assert (finding["kind"], finding["blocked"]) == ("unwritten_pages", True)
    assert (finding["counts"]["reserved_tokens"], finding["counts"]["written_tokens"]) == (1503, 1)
    assert finding["previous_owner"] not in (None, finding["request_id"])
    deployment.wait_until_disabled()

    agent.process.kill()
    try:
        deployment.restart("decode")
        assert customers.complete(deployment.lab.url("decode"), "Hello").status == 503
        assert customers.complete(deployment.router, "Hello", timeout_s=60).status == 503
    finally:
        agent.start()
    assert deployment.is_disabled()

    agent.command("enable", MODEL, "--reason", "test", "--force")
    agent.wait_for_ranks(disabled=False)
    assert customers.complete(deployment.router, "Hello", 2).status == 200
    assert {f["kind"] for f in deployment.findings()} == {"unwritten_pages"}
    files = [path for path in agent.shared.rglob("*") if path.is_file()]
    for path in (*files, agent.process.log):
        assert b"walnut" not in path.read_bytes()
        assert b"weather" not in path.read_bytes()


@pytest.mark.setups("1.0.1")
def test_an_engine_that_is_asked_to_stop_is_not_taken_for_silent(deployment):
    deployment.lab.processes.pop("prefill").terminate()

    def states():
        return {engine["state"] for engine in deployment.agents["prefill"].status()["engines"]}

    wait_until(lambda: states() == {"stopped"}, "the agent to see the shutdown", 20)
    assert deployment.findings() == []
    deployment.lab.start("prefill", hooks=True)
