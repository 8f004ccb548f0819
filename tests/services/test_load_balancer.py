"""The manual's HAProxy set-up, while the agent that it asks is stopped."""

import time

from tests.services.haproxy import haproxy
from tests.services.nodes import Node, eventually, start_all
from tests.services.servers import Recorder
from tests.unit.samples import MODEL


def statuses_for_a_second(node, url):
    """That is four rounds of HAProxy's check."""
    return {time.sleep(0.1) or node.http.get(url).status_code for _ in range(10)}


def test_an_agents_restart_neither_takes_a_node_out_nor_lets_one_in(stack, tmp_path):
    (node,) = start_all(stack, Node(tmp_path, "node"))
    engine = stack.enter_context(Recorder())
    front = stack.enter_context(haproxy(tmp_path, MODEL, engine.url, node.url))

    node.process.kill()
    assert statuses_for_a_second(node, front) == {200}
    node.start()
    assert statuses_for_a_second(node, front) == {200}
    assert " is DOWN" not in (tmp_path / "haproxy.log").read_text()

    node.disable(MODEL)
    eventually(lambda: node.http.get(front).status_code == 503, "HAProxy's refusal")
    assert " is DOWN" in (tmp_path / "haproxy.log").read_text()
    node.process.kill()
    assert statuses_for_a_second(node, front) == {503}
