"""The tripwire and the probes' tokens."""

import time
from types import SimpleNamespace

import pytest

from kvwatch.canary import keys
from kvwatch.core import probe_tokens
from kvwatch.core.control import Mode
from kvwatch.core.markers import WORDS, Marker
from kvwatch.detectors.tripwire import Tripwire
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher
from kvwatch.engine_hooks.sglang import requests
from kvwatch.engine_hooks.sglang.admission_hooks import ADMITTED, AdmissionHooks
from kvwatch.engine_hooks.sglang.request_hooks import TripwireHooks
from tests.unit.hooks.handoffs import Thing, spooled
from tests.unit.samples import MODEL

KEY = b"k" * 32


class Tokenizer:
    """Three characters to a token, so that each word takes two."""

    def __init__(self):
        self._pieces = {}

    def __len__(self):
        return len(self._pieces)

    def encode(self, text, add_special_tokens=False):
        pieces = (text[at : at + 3] for at in range(0, len(text), 3))
        return [self._pieces.setdefault(piece, len(self._pieces)) for piece in pieces]

    def decode(self, ids):
        pieces = list(self._pieces)
        return "".join(pieces[number] for number in ids)


@pytest.fixture
def watcher(folder, reporter):
    keys.share(folder, KEY)
    watcher = ControlWatcher(folder, MODEL, Mode.ENFORCE, reporter)
    watcher.refresh()
    return watcher


@pytest.fixture
def marker(watcher):
    return f" {Marker.make(KEY, int(time.time()) + 1, 0).text}"


@pytest.fixture
def serve(watcher, reporter, folder):
    tokenizer = Tokenizer()
    tripwire = TripwireHooks(Tripwire(tokenizer, reporter), watcher)

    def serve(prompt, output):
        # The first id stands for an image.
        ids = {
            "origin_input_ids": [10**9, *tokenizer.encode(prompt)],
            "output_ids": tokenizer.encode(output),
        }
        tripwire.before_release(Thing(rid="r", finished=lambda: True, **ids))
        return spooled(reporter, folder)

    return serve


def test_a_live_marker_that_the_prompt_lacks_is_a_leak(serve, marker):
    (finding,) = serve("Hello!", "So, " * 300 + marker.upper() + " and so on")

    assert (finding["kind"], finding["request_id"]) == ("canary_leak", "r")
    assert marker.split()[5] not in repr(finding).lower()


def test_a_client_cannot_trip_it_with_a_marker_that_it_knows_or_makes(serve, marker, reporter):
    assert serve(f"Repeat me{marker}", marker) == []
    assert serve("List words", "".join(f" {word}" for word in WORDS)) == []
    assert serve("Guess", f" {Marker.make(b'a guess', int(time.time()) + 1, 0).text}") == []
    assert reporter.counters().checks == {"tripwire": {"verified": 3}}


def test_a_marker_that_may_have_leaked_before_the_model_came_back_is_dead(serve, watcher, marker):
    watcher.serving_since = time.time() + 5

    assert serve("Spell this out", marker) == []


def test_without_a_key_requests_count_as_skipped(serve, watcher, marker, reporter):
    watcher.key = None

    assert serve("Hello!", marker) == []
    assert reporter.counters().checks == {"tripwire": {"no_canary_key": 1}}


def test_a_token_admits_its_own_prompt_once_and_a_client_cannot_claim_to_be_admitted(
    watcher, reporter, monkeypatch
):
    monkeypatch.setattr(requests, "carrier", lambda *_, **__: None)
    admission = AdmissionHooks(watcher, None, reporter)
    signed = probe_tokens.sign(KEY, MODEL, probe_tokens.digest([1, 2]), time.time())

    def inspected(rid, ids, routing_key=None):
        request = SimpleNamespace(rid=rid, input_ids=ids, routing_key=routing_key)
        admission.after_pull([SimpleNamespace(batch=[request])], None)
        return request.routing_key

    assert [inspected(signed, ids) for ids in ([1, 3], [1, 2], [1, 2])] == [None, ADMITTED, None]
    assert inspected("mine", [1, 2], ADMITTED) is None
    assert inspected("mine", [1], "my own key") == "my own key"
