import pytest

from kvwatch.core.reports import Setup
from kvwatch.engine_hooks.gate import VOTE_FAILED, VOTE_SUCCESS
from kvwatch.engine_hooks.releases import Releases
from tests.unit.hooks.handoffs import Thing, spooled


@pytest.mark.parametrize(
    ("situation", "counted", "reported"),
    [
        ({}, 1, 1),
        ({"deferred": False}, 1, 0),
        ({"acknowledged": True}, 0, 0),
        ({"aborted": False}, 0, 0),
        ({"poll": VOTE_SUCCESS}, 0, 0),
        ({"offered": False}, 0, 0),
        ({"had_arrived": True}, 0, 0),
    ],
)
def test_a_release_is_unsafe_only_while_prefill_may_be_writing(
    reporter, folder, situation, counted, reported
):
    reporter.setup = Setup(deferred_release=situation.get("deferred", True))
    manager = Thing(is_abort_release_safe=lambda *_: situation.get("acknowledged", False))
    receiver = Thing(kv_mgr=manager, bootstrap_room=1, bootstrap_infos=[{}])
    receiver.abort_notified = situation.get("aborted", True)
    decode_req = Thing(
        req=Thing(rid="r", bootstrap_host="h", bootstrap_port=1), kv_receiver=receiver
    )
    if situation.get("offered", True):
        receiver._kvwatch = Thing(kv=[4, 5])
    if situation.get("had_arrived"):
        decode_req._kvwatch_inspection = object()
    releases = Releases(reporter)

    releases.polled([situation.get("poll", VOTE_FAILED)], [decode_req])
    for _ in range(2):
        releases.releasing(decode_req.req)

    assert reporter.counters().totals.get("unsafe_releases", 0) == counted
    assert [(f["kind"], f["counts"]) for f in spooled(reporter, folder)] == [
        ("unsafe_release", {"pages": 2})
    ] * reported
