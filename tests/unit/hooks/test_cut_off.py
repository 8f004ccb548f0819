"""How the requests end that a latch cuts off. tests/engine/test_aborts.py has the real queues."""

import sys
from types import SimpleNamespace

import pytest

from kvwatch.engine_hooks.runtime.control_watcher import REFUSAL
from kvwatch.engine_hooks.runtime.peer_abort import PeerAborter
from kvwatch.engine_hooks.sglang import requests
from kvwatch.engine_hooks.sglang.admission_hooks import AdmissionHooks
from tests.unit.hooks.handoffs import Thing


class Abort(SimpleNamespace):
    def __init__(self, message, status_code):
        super().__init__(message=message, status_code=status_code)

    def to_json(self):
        return vars(self)


@pytest.fixture
def admission(reporter, monkeypatch):
    engine = SimpleNamespace(AbortReq=SimpleNamespace, FINISH_ABORT=Abort)
    for module in ("io_struct", "schedule_batch"):
        monkeypatch.setitem(sys.modules, f"sglang.srt.managers.{module}", engine)
    return AdmissionHooks(None, PeerAborter(reporter), reporter)


def admit(admission, finished_reason=None):
    req = Thing(rid="r", finished_reason=finished_reason)
    assert not admission.before_admit(None, req, False)
    return req


def order(admission, *, disabled):
    scheduler = SimpleNamespace(rust_server=None, disaggregation_mode=SimpleNamespace(value="null"))
    carrier = requests.carrier({"mode": "enforce", "disabled": disabled}, abort_all=disabled)
    admission.before_abort(scheduler, carrier)


def test_they_end_with_503_even_if_the_model_is_back_by_then_and_later_ones_do_not(admission):
    streamed, queued, unfinished = admit(admission, "aborted"), admit(admission), admit(admission)
    order(admission, disabled=True)
    order(admission, disabled=False)
    later = admit(admission, "length")
    aborts = [SimpleNamespace(finished_reason=None) for _ in range(3)]

    admission.before_stream(None, [streamed, unfinished, later])
    for abort, req in zip(aborts, (queued, later, None), strict=True):
        admission.before_send_abort(None, abort, req)

    refusal = Abort(REFUSAL, 503)
    assert [r.finished_reason for r in (streamed, unfinished, later)] == [refusal, None, "length"]
    assert [abort.finished_reason for abort in aborts] == [refusal.to_json(), None, None]


def test_a_change_of_mode_ends_nothing(admission):
    req = admit(admission, "length")

    order(admission, disabled=False)
    admission.before_stream(None, [req])

    assert req.finished_reason == "length"
