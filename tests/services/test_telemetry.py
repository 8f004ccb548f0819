"""A real agent's OTLP, JSON log and messages to systemd."""

import json
import socket

import psutil

from kvwatch.lab.process import HOST
from tests.services.nodes import Node, eventually
from tests.services.otlp import Receiver, plain
from tests.services.servers import Recorder
from tests.unit.samples import MODEL

HEADER_SECRET, SIGNING_SECRET = "the-collectors-key", "the webhook's signing secret"


def test_one_trace_runs_from_a_finding_to_each_action_and_the_page(tmp_path, stack, pagerduty):
    otlp, service = stack.enter_context(Receiver()), stack.enter_context(Recorder(status=503))
    (tmp_path / "secret").write_text(SIGNING_SECRET)
    webhook = {"name": "gateway", "url": f"{service.url}/hidden", "secret": {"file": "secret"}}
    env = otlp.env | {
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={HEADER_SECRET},Mistyped: Bearer {HEADER_SECRET}",
        "OTEL_SERVICE_NAME": "renamed",
        "KVWATCH_LOG_FORMAT": "json",
    }
    settings = {"switch": {"webhooks": [webhook]}, "pagerduty": pagerduty.settings()}
    node = stack.enter_context(Node(tmp_path, "node", env=env, **settings))

    found = node.find(MODEL, request_id="a-caller's-id", detail="one\ntwo")
    eventually(lambda: service.calls, "the webhook")
    service.status = 200
    eventually(lambda: "confirmed" in str(node.model(MODEL)["actions"]), "the second try")
    eventually(lambda: pagerduty.incidents and "kvwatch_model_disabled" in otlp.metrics(), "a page")
    node.process.terminate()

    (root,) = (span for span in otlp.spans(found.id) if not span.parent)
    children = [span for span in otlp.spans(found.id) if span.parent == root.id]
    actions = {f"action {name}" for name in ("engines", "load_balancer", "gateway")}
    assert {span.name for span in children} == {"policy", "disable", "page trigger", *actions}
    assert (root.name, root.attributes["kvwatch.kind"]) == ("finding", "unwritten_pages")
    assert (root.resource["service.name"], root.resource["kvwatch.node"]) == ("renamed", "node")
    tries = [span for span in children if span.name == "action gateway"]
    assert (tries[0].error, tries[-1].error) == (f"{HOST} answered 503", "")
    assert service.calls[0].headers["traceparent"].startswith(f"00-{found.id}-{tries[0].id}-")

    (disabled,) = otlp.metrics()["kvwatch_model_disabled"].gauge.data_points
    assert (plain(disabled.attributes), disabled.as_double) == ({"model": MODEL}, 1)
    assert otlp.metrics()["kvwatch_findings"].sum.is_monotonic
    (record,) = (record for record in otlp.logs() if record.severity_text == "CRITICAL")
    lines = [json.loads(line) for line in node.process.output().splitlines()]
    (line,) = (line for line in lines if line["level"] == "CRITICAL")
    assert line["trace_id"] == record.trace_id.hex() == found.id
    assert line["message"] == record.body.string_value
    assert {headers["x-key"] for headers in otlp.headers} == {HEADER_SECRET}
    assert "it must be name=value" in node.process.output()
    sent = otlp.everything() + node.process.output().encode()
    for private in (HEADER_SECRET, SIGNING_SECRET, "hidden", "a-caller's-id"):
        assert private.encode() not in sent


def test_traces_go_over_grpc_and_systemd_hears_ready_alive_and_stopping(tmp_path, stack):
    otlp = stack.enter_context(Receiver("grpc"))
    systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind("")
    systemd.settimeout(60)
    address = f"@{systemd.getsockname()[1:].decode()}"
    node = Node(
        tmp_path, "node", env=otlp.env | {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "900000"}
    )
    node.launch()
    stack.push(node)

    assert systemd.recv(100) == b"READY=1"
    node.disable(MODEL).raise_for_status()
    node.enable(MODEL).raise_for_status()
    assert [systemd.recv(100), systemd.recv(100)] == [b"WATCHDOG=1"] * 2
    node.process.terminate()

    assert b"STOPPING=1" in (systemd.recv(100) for _ in range(100))
    assert {span.name for span in otlp.spans() if not span.parent} == {"disable", "enable"}


def test_a_collector_that_never_answers_holds_up_neither_the_switch_nor_the_exit(tmp_path, stack):
    deaf = stack.enter_context(socket.create_server((HOST, 0)))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{deaf.getsockname()[1]}",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        "OTEL_BSP_SCHEDULE_DELAY": "1",
    }
    node = stack.enter_context(Node(tmp_path, "node", env=env))

    for model in ("first", "second"):
        node.find(model)
        eventually(lambda model=model: node.refuses(model), "the latch")
    agent = psutil.Process(node.process.pid)
    agent.terminate()

    eventually(lambda: agent.status() == psutil.STATUS_ZOMBIE, "the agent to exit")
