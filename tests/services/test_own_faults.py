"""An agent process that is frozen, loses its folder, or has its clock set."""

import contextlib
import os
import signal
import threading
import time

import pytest

from kvwatch.agent.checks.self_check import CLOCK_JUMPED, FOLDER_FAILS, FROZEN
from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.core.folder import Folder
from kvwatch.engine_hooks.runtime.reporter import Reporter
from tests.services.disks import SmallDisk
from tests.services.monitoring import Prometheus
from tests.services.nodes import Node, eventually, start_all
from tests.services.wall_clock import HOUR_S, YEAR_S, WallClock
from tests.unit.samples import MODEL, facts

# Long enough for each of the agent's loops to have had two turns.
A_WHILE_S = 1.2


def start(stack, node):
    """With the reports of a healthy rank."""
    start_all(stack, node)
    reporter, done = Reporter(node.folder, Mode.ENFORCE), threading.Event()
    reporter.facts = facts(role="unified")

    def report():
        while not done.wait(0.3):
            # Its own finding about the folder would hide whether the agent makes one.
            with contextlib.suppress(OSError):
                reporter._publish()

    thread = threading.Thread(target=report)
    thread.start()
    stack.callback(thread.join)
    stack.callback(done.set)
    node.wait_for_ranks()
    return node


def blind(node):
    return [found for found in node.findings()[::-1] if found["kind"] == "blind"]


def assert_only_blind(node, pagerduty, *details):
    eventually(lambda: len(blind(node)) >= len(details), "the findings")
    eventually(lambda: pagerduty.about("unknown", "blind"), "the page")
    time.sleep(A_WHILE_S)
    assert [found["detail"] for found in blind(node)] == list(details)
    assert f'findings_total{{kind="blind"}} {len(details)}.0' in node.get("/metrics").text
    (page,) = pagerduty.about("unknown", "blind")
    assert (page.is_open, len(page.triggers)) == (True, 1)
    assert details[0] in page.payload["summary"]
    assert node.get(f"/readyz/{MODEL}").status_code == 200
    assert not node.refuses(MODEL)
    assert [rank["state"] for rank in node.status()["engines"]] == ["live"]


@contextlib.contextmanager
def frozen(node):
    os.kill(node.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(node.process.pid, signal.SIGCONT)


def test_a_frozen_agent_is_down_to_prometheus_and_then_reports_its_gap(stack, tmp_path, pagerduty):
    node = start(stack, Node(tmp_path, "frozen", pagerduty=pagerduty.settings(), frozen_after_s=4))
    prometheus = stack.enter_context(Prometheus(tmp_path / "prometheus", [node]))
    prometheus.wait_until_up()
    down = 'ALERTS{alertname="KvwatchAgentDown", instance!=""}'
    with frozen(node):
        time.sleep(1)
    eventually(lambda: prometheus.now("up == 1") and not prometheus.now(down), "a scrape")
    assert (blind(node), pagerduty.incidents) == ([], [])

    with frozen(node):
        began, leak = time.monotonic(), node.find("leaking")
        eventually(lambda: prometheus.now(down), "the rule to see it")
        time.sleep(max(0, began + 4 - time.monotonic()))
        frozen_s = time.monotonic() - began

    assert_only_blind(node, pagerduty, FROZEN)
    assert frozen_s - 1 <= blind(node)[0]["counts"]["frozen_s"] <= frozen_s + 5
    assert node.latches() == {"leaking"}
    assert leak.id in [found["id"] for found in node.findings()]
    eventually(lambda: not prometheus.now(down), "the alert to end")


@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_a_folder_that_fails_is_blind_and_loses_no_disable(stack, tmp_path, pagerduty, fault):
    disk = stack.enter_context(SmallDisk(tmp_path / "disk"))
    node = Node(tmp_path, "disk", disk.wrap(), pagerduty=pagerduty.settings())
    node.folder = Folder(disk.outside)
    # An empty reserve stands for one that has been used up.
    node.folder.private.mkdir()
    (node.folder.private / "reserve").touch()
    start(stack, node)
    assert (blind(node), pagerduty.incidents) == ([], [])

    disk.fill() if fault == "full" else disk.make_read_only()

    assert_only_blind(node, pagerduty, FOLDER_FAILS)
    assert (blind(node)[0]["sequence"] is None) == (fault == "full")
    spare = node.disable("into-the-spare")
    assert spare.status_code == 507 or node.refuses("into-the-spare")
    if fault == "full":
        disk.fill()
    answer = node.disable("by-hand")
    assert (answer.status_code, "holds in this agent's memory" in answer.text) == (507, True)
    assert node.get("/readyz/by-hand").status_code == 503

    disk.empty() if fault == "full" else disk.make_writable()

    eventually(lambda: not pagerduty.about(None, "storage")[0].is_open, "the disk's page to end")
    node.process.kill()
    assert node.latches() == {"into-the-spare", "by-hand"}
    node.start()
    assert [found["detail"] for found in blind(node)] == [FOLDER_FAILS]


def test_a_clock_that_jumps_is_blind_and_stops_nothing(stack, tmp_path, pagerduty):
    clock = WallClock(tmp_path / "clock")
    node = start(stack, Node(tmp_path, "jumpy", env=clock.env, pagerduty=pagerduty.settings()))
    silence = node.post("/v1/silences", reason="racks", seconds=600, problem="double_free").json()
    for step_s in (5, -5):
        clock.jump(step_s)
        time.sleep(A_WHILE_S)
    assert (blind(node), pagerduty.incidents) == ([], [])

    # The stand-in's certificate is valid through all of these.
    jumps = [3 * HOUR_S, 10 * YEAR_S, -11 * YEAR_S]
    for count, jump_s in enumerate(jumps, 1):
        clock.jump(jump_s)
        eventually(lambda count=count: len(blind(node)) == count, "the finding")
        assert [found["id"] for found in node.status()["silences"]] == [silence["id"]]

    assert_only_blind(node, pagerduty, *[CLOCK_JUMPED] * 3)
    counts = [found["counts"] for found in blind(node)]
    assert [c.get("forward_s") or -c["back_s"] for c in counts] == pytest.approx(jumps, abs=1)
    pagerduty.mishaps.append(500)
    node.find("leaking", Kind.FOREIGN_PAGE)
    eventually(lambda: pagerduty.about("leaking", "leak"), "the page's second try")
    assert node.latches() == {"leaking"}
