import asyncio
import json
import sys
import time
from types import SimpleNamespace

import pytest

from kvwatch.canary import keys
from kvwatch.core import probe_tokens, records
from kvwatch.core.control import Control, Latch, Mode
from kvwatch.core.folder import write_atomically
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher, ModelControl
from kvwatch.engine_hooks.runtime.http_middleware import DisabledModelMiddleware
from kvwatch.engine_hooks.runtime.peer_abort import PeerAborter
from kvwatch.engine_hooks.sglang import requests
from kvwatch.engine_hooks.sglang.admission_hooks import AdmissionHooks
from kvwatch.engine_hooks.sglang.front_ends import ROUTES
from tests.unit.hooks.handoffs import spooled
from tests.unit.samples import MODEL

LATCH = Latch(deployment="d", scope="model", since=0, by="b", reason="r", finding_id=None)


@pytest.fixture
def watcher(folder, reporter):
    return ControlWatcher(folder, MODEL, Mode.BLOCK, reporter)


@pytest.fixture
def tell(folder, watcher):
    def tell(*disabled, mode=None):
        control = Control(mode, dict.fromkeys(disabled, LATCH))
        write_atomically(folder.control, records.encode(control), durable=False)
        watcher.refresh()

    return tell


def test_an_engine_follows_the_mode_and_its_own_models_latch(watcher, tell):
    tell("another model")
    assert watcher.control == ModelControl(Mode.BLOCK, disabled=False)

    tell(MODEL, mode=Mode.OBSERVE)
    assert watcher.control == ModelControl(Mode.OBSERVE, disabled=True)


def test_deleting_or_breaking_the_file_clears_no_latch(folder, watcher, tell, reporter):
    tell(MODEL)
    folder.control.unlink()
    watcher.refresh()
    folder.control.write_text("{")
    watcher.refresh()

    assert watcher.control.disabled
    assert [finding["kind"] for finding in spooled(reporter, folder)] == ["blind"]


def test_breaking_the_file_sets_no_latch_on_a_running_engine(folder, watcher, tell):
    tell()
    folder.control.write_text("{")
    watcher.refresh()

    assert not watcher.control.disabled


def test_an_engine_that_starts_on_an_unreadable_file_refuses_until_it_knows(folder, watcher, tell):
    folder.control.write_text('{"format": 2}')
    watcher.refresh()
    assert watcher.control.disabled

    tell()
    assert not watcher.control.disabled


def test_a_rank_changes_state_only_when_the_order_arrives_with_the_requests(
    watcher, tell, reporter, monkeypatch
):
    engine = SimpleNamespace(AbortReq=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "sglang.srt.managers.io_struct", engine)
    leader, follower = (AdmissionHooks(w, PeerAborter(reporter), reporter) for w in (watcher, None))
    tell(MODEL)
    forged = requests.carrier({"mode": "observe", "disabled": False}, abort_all=False)
    messages = [forged]

    follower.after_pull(messages, None)
    leader.after_pull(messages, None)
    leader.after_pull(later := [], None)
    assert ([message.abort_all for message in messages], later) == ([True, False], [])
    assert not reporter.disabled

    for message in messages:
        follower.before_abort("scheduler", message)
    assert (reporter.mode, reporter.disabled) == (Mode.BLOCK, True)


def knock(watcher, method, path, *body):
    """Returns the statuses that the client saw, and the bodies that the engine saw."""
    statuses, seen = [], []
    parts = [{"body": part, "more_body": i < len(body)} for i, part in enumerate(body, 1)]

    async def engine(_scope, receive, send):
        seen.append(b"".join([(await receive())["body"] for _ in body]))
        await send({"status": 200})

    async def receive():
        return parts.pop(0)

    async def send(message):
        statuses.extend([message["status"]] if "status" in message else [])

    asyncio.run(
        DisabledModelMiddleware(engine, watcher, ROUTES)(
            {"method": method, "path": path}, receive, send
        )
    )
    return statuses, seen


def test_the_middleware_refuses_inference_alone_and_only_while_disabled(watcher, tell):
    assert knock(watcher, "POST", "/generate", b"{}") == ([200], [b"{}"])

    tell(MODEL)

    assert knock(watcher, "POST", "/generate", b"{}") == ([503], [])
    assert knock(watcher, "GET", "/health", b"") == ([200], [b""])
    assert knock(watcher, "POST", "/flush_cache", b"") == ([200], [b""])


@pytest.mark.parametrize(("key", "status"), [(b"the key", 200), (b"a guess", 503)])
def test_the_middleware_opens_for_a_signed_probe(folder, watcher, tell, key, status):
    keys.share(folder, b"the key")
    tell(MODEL)
    body = json.dumps(
        {"rid": probe_tokens.sign(key, MODEL, probe_tokens.digest([1]), time.time())}
    ).encode()

    assert knock(watcher, "POST", "/generate", body[:20], body[20:])[0] == [status]


def test_a_refused_half_is_shown_to_the_scheduler_and_answered_once(watcher, tell):
    tell(MODEL)

    outcome = knock(watcher, "POST", "/v1/completions", b'{"bootstrap', b'_room": 1}')

    assert outcome == ([503], [b'{"bootstrap_room": 1}'])


@pytest.mark.parametrize(("heard_at", "calls"), [(3, 3), (None, 10)])
def test_a_peer_is_told_until_it_has_heard_but_not_for_ever(reporter, clock, heard_at, calls):
    peers, told = PeerAborter(reporter, clock), []
    peers.release(lambda: told.append(clock.now) or len(told) == heard_at)

    for _ in range(100):
        peers.notify_due()
        clock.now += 1

    assert len(told) == calls


def test_an_engine_that_cannot_look_into_the_folder_says_that_it_obeys_no_latch(
    folder, watcher, tell, reporter, monkeypatch
):
    def refused(*_, **__):
        raise PermissionError(13, "Permission denied")

    reporter.coverage = {"latch": "active"}
    with monkeypatch.context() as outside_the_group:
        outside_the_group.setattr(type(folder.control), "stat", refused)
        watcher.refresh()

    assert reporter.snapshot().coverage == {"latch": "folder_unreadable"}
    assert "no latch is obeyed" in spooled(reporter, folder)[0]["detail"]

    tell(MODEL)
    assert (reporter.coverage, watcher.control.disabled) == ({"latch": "active"}, True)
