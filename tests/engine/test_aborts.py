"""Requests that a client or a latch ends half-way."""

import concurrent.futures
import itertools
import time

import pytest

from kvwatch.engine_hooks.runtime.control_watcher import REFUSAL
from kvwatch.lab.cluster import MODEL
from kvwatch.lab.faults import Fault
from kvwatch.lab.process import wait_until
from tests.engine import traffic
from tests.engine.setups import SINGLE, VERSIONS
from tests.engine.test_switch import disable

_rooms = itertools.count(7000)
_CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
SHAPES = [
    ("/generate", traffic.generation(text="Hello")),
    ("/generate", traffic.generation(text="Hello", stream=True)),
    ("/v1/chat/completions", _CHAT),
    ("/v1/chat/completions", _CHAT | {"stream": True}),
]


@pytest.fixture
def clients():
    with concurrent.futures.ThreadPoolExecutor(40) as pool:
        yield pool


def next_line(lab, role, line):
    """Returns what waits until the engine has logged the line once more."""
    process = lab.processes[role]
    before = process.output().count(line)
    return lambda: wait_until(lambda: process.output().count(line) > before, line, 60)


def send(clients, lab, roles, shapes=SHAPES):
    """Each shape to these roles, as the router would. Returns each role's replies to come."""
    replies = {role: [] for role in roles}
    for path, body in shapes:
        pairing = {} if lab.spec.single_node else lab.pairing(next(_rooms))
        for role in roles:
            reply = clients.submit(traffic.post, lab.url(role), path, body | pairing, 60)
            replies[role].append(reply)
    return replies


def assert_refused(replies):
    for response in (reply.result() for reply in replies):
        assert "kvwatch" not in response.text
        assert REFUSAL in response.text
        if "event-stream" in response.headers["content-type"]:
            assert '_code":503' in response.text or '"code":503' in response.text.replace(" ", "")
        else:
            assert response.status_code == 503


@pytest.mark.setups("0.5.19")
@pytest.mark.parametrize("moment", ["before its pages", "after its pages"])
def test_an_abort_on_prefill_during_the_last_chunk_fails_the_request_alone(
    deployment, clients, moment
):
    lab, room = deployment.lab, next(_rooms)
    if moment == "before its pages":
        lab.inject(Fault.SLOW_PEERS)
    else:
        lab.inject(None, delay_s=3)
    request = {"input_ids": traffic.tokens(40, room), "rid": f"gone-{room}", **lab.pairing(room)}
    stamped = deployment.counters("prefill").totals.get("stamped_handoffs", 0)
    _, answer = (clients.submit(traffic.generate, lab.url(role), **request) for role in lab.roles)

    def is_sending():
        return deployment.counters("prefill").totals.get("stamped_handoffs", 0) > stamped

    wait_until(is_sending, "the last chunk", 60)
    traffic.post(lab.url("prefill"), "/abort_request", {"rid": request["rid"]})

    assert answer.result().status_code == 500
    assert deployment.findings() == []
    assert deployment.counters().checks["length"]["aborted"]
    lab.inject(None)
    assert traffic.generate(deployment.router, text="Hello").status_code == 200


@pytest.mark.setups(*SINGLE)
def test_a_latch_ends_waiting_requests_with_503(deployment, clients):
    lab, role = deployment.lab, deployment.reader
    all_wait = next_line(lab, role, "stalled with 4 waiting")
    lab.inject(Fault.STALL)
    replies = send(clients, lab, [role])
    all_wait()

    disable(deployment, role)

    assert_refused(replies[role])


@pytest.mark.setups(*VERSIONS)
def test_a_latch_ends_the_requests_of_every_queue_with_503(deployment, clients):
    lab = deployment.lab
    decode_waits, prefill_waits = (
        next_line(lab, role, "stalled with 2 waiting") for role in ("decode", "prefill")
    )
    lab.inject(Fault.STALL, "decode")
    waiting_on_decode = send(clients, lab, lab.roles, SHAPES[1:3])["decode"]
    decode_waits()
    lab.inject(Fault.STALL)
    waiting_on_prefill = send(clients, lab, lab.roles, SHAPES[::3])
    prefill_waits()
    bootstrapping = send(clients, lab, ["prefill"])["prefill"]
    # Decode's pool has room for five requests: one more is offered pages, and the rest wait.
    receiving_or_unallocated = send(clients, lab, ["decode"], SHAPES * 2)["decode"]
    time.sleep(1)

    disable(deployment, "prefill")
    assert_refused(waiting_on_prefill["prefill"] + bootstrapping)
    # Left waiting for prefill, these would hang for five minutes.
    assert all(
        "error" in r.result().text or "abort" in r.result().text
        for r in waiting_on_prefill["decode"]
    )
    disable(deployment, "decode")
    assert_refused(waiting_on_decode + receiving_or_unallocated)

    lab.inject(None)
    for agent in deployment.agents.values():
        agent.command("enable", MODEL, "--reason", "test", "--force")
        agent.wait_for_ranks(disabled=False)
    assert traffic.generate(deployment.router, text="Hello").status_code == 200
    assert {finding["kind"] for finding in deployment.findings()} <= {"unsafe_release"}
