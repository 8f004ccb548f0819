"""An agent process, real HAProxy, a webhook's receiver and a command."""

import hmac
import json
import os
import signal

import httpx
import pytest

from tests.services.haproxy import haproxy
from tests.services.nodes import Node, eventually, start_all
from tests.services.servers import Recorder

MODEL = "acme/model@v1"


def test_haproxy_cuts_streams_and_stops_routing_for_one_model(stack, tmp_path):
    (node,) = start_all(stack, Node(tmp_path, "node"))
    engine = stack.enter_context(Recorder())
    front = stack.enter_context(haproxy(tmp_path, MODEL, engine.url, node.url))
    (tmp_path / "other").mkdir()
    other = stack.enter_context(haproxy(tmp_path / "other", "other", engine.url, node.url))

    with node.http.stream("GET", f"{front}/stream") as response:
        assert response.status_code == 200
        node.find(MODEL)
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            response.read()

    engine.calls.clear()
    assert (node.http.get(front).status_code, engine.calls) == (503, [])
    assert node.http.get(other).status_code == 200
    eventually(lambda: node.actions(MODEL).get("load_balancer") == "confirmed", "confirmation")
    node.enable(MODEL)
    eventually(lambda: node.http.get(front).is_success, "HAProxy to route again")


def test_a_failing_action_pages_and_holds_up_no_other(stack, tmp_path, pagerduty):
    receiver, flag = stack.enter_context(Recorder(500)), tmp_path / "flag"
    hook = {"name": "gateway", "url": f"{receiver.url}/s3cret", "secret": {"env": "SIGNING"}}
    command = {"name": "flag", "repeat_s": 0.1, "disable": ["touch", str(flag)]}
    command |= {"check": ["test", "-e", str(flag)], "enable": ["rm", str(flag)]}
    stuck = {"name": "stuck", "disable": ["sleep", "20"], "timeout_s": 20}
    node = Node(tmp_path, "node", env={"SIGNING": "key"}, pagerduty=pagerduty.settings())
    start_all(stack, node)

    node.config_file.write_text("swich: {}")
    os.kill(node.process.pid, signal.SIGHUP)
    eventually(lambda: "line 1: swich" in str(node.status()["reload_problem"]), "the refusal")
    node.configure(switch={"page_after_s": 1, "webhooks": [hook], "commands": [stuck, command]})
    os.kill(node.process.pid, signal.SIGHUP)
    eventually(lambda: not node.status()["reload_problem"], "the reload")

    node.find(MODEL)
    eventually(flag.exists, "the command")
    flag.unlink()
    eventually(flag.exists, "the command to be repeated")

    def failures():
        pages = pagerduty.about(MODEL, "action_failed")
        return {page.payload["custom_details"]["action"] for page in pages if page.is_open}

    eventually(lambda: {"gateway", "stuck"} <= failures(), "a page for each")
    assert pagerduty.about(MODEL, "leak")
    receiver.status = 200
    eventually(lambda: failures() == {"stuck"}, "the webhook's page to be resolved")

    node.process.kill()
    node.configure(switch={"webhooks": [hook], "commands": [command]})
    node.start()
    node.enable(MODEL).raise_for_status()
    call = receiver.calls[-1]
    signed = f"{call.headers['X-Kvwatch-Timestamp']}.".encode() + call.body
    expected = f"v1={hmac.new(b'key', signed, 'sha256').hexdigest()}"
    assert call.headers["X-Kvwatch-Signature"] == expected
    assert {"event": "enable", "model": MODEL}.items() <= json.loads(call.body).items()
    assert not flag.exists()
    assert "s3cret" not in node.process.output() + repr(pagerduty.incidents)
