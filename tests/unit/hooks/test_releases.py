import pytest

from kvwatch.core.reports import Setup
from kvwatch.engine_hooks.sglang.transports import FAILED, SUCCESS
from tests.unit.hooks.handoffs import Nodes, Transfer


@pytest.mark.parametrize(
    ("situation", "counted", "reported"),
    [
        ({}, 1, 1),
        ({"deferred": False}, 1, 0),
        ({"acknowledged": True}, 0, 0),
        ({"aborted": False}, 0, 0),
        ({"poll": SUCCESS}, 0, 0),
        ({"offered": False}, 0, 0),
        ({"had_arrived": True}, 0, 0),
    ],
)
def test_a_release_is_unsafe_only_while_prefill_may_be_writing(situation, counted, reported):
    nodes = Nodes()
    nodes.reporter.setup = Setup(deferred_release=situation.get("deferred", True))
    transfer = Transfer(nodes, 8)
    receiver = transfer.decode_req.kv_receiver
    receiver.kv_mgr.is_abort_release_safe = lambda *_: situation.get("acknowledged", False)
    receiver.bootstrap_room, receiver.bootstrap_infos = transfer.room, [{}]
    receiver.abort_notified = situation.get("aborted", True)
    if not situation.get("offered", True):
        del receiver._kvwatch
    if situation.get("had_arrived"):
        transfer.deliver().vote()

    nodes.vote([situation.get("poll", FAILED)], [transfer.decode_req])
    for _ in range(2):
        nodes.receiver.before_release(transfer.decode_req.req)

    assert nodes.reporter.counters().totals.get("unsafe_releases", 0) == counted
    assert [(f["kind"], f["counts"]) for f in nodes.findings()] == [
        ("unsafe_release", {"pages": 2})
    ] * reported
