"""A pipeline's gate comes before the engine's own wait for its staging buffer."""

from types import SimpleNamespace
from unittest import mock

import pytest

from kvwatch.detectors.ledger.rank_vote import GroupVote
from kvwatch.engine_hooks.sglang.decode_hooks import DecodeHooks


@pytest.mark.parametrize(("timed_out", "passed_on"), [(False, {}), (True, {"late": True})])
def test_bytes_that_are_still_being_scattered_are_not_judged(timed_out, passed_on):
    staging = mock.Mock(is_done=lambda _: False, is_failed=lambda _: timed_out)
    waiting = mock.Mock(req=SimpleNamespace(rid="late"))
    queue = SimpleNamespace(queue=mock.Mock(items=lambda: [waiting]), staging_handler=staging)
    receiver, concluded = mock.Mock(), {"late": False}
    hooks = DecodeHooks(receiver, mock.Mock(), mock.Mock(), mock.Mock(), GroupVote())

    hooks.after_gate_stage(concluded, SimpleNamespace(disagg_decode_transfer_queue=queue))

    assert concluded == passed_on and not receiver.mock_calls
    staging.advance_scatter.assert_called_once_with(waiting)
