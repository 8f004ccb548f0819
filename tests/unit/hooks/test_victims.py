"""Whose KV a request has read."""

import json

import pytest

from kvwatch.core import records
from kvwatch.core.control import Mode
from kvwatch.detectors.ledger import authors
from kvwatch.engine_hooks.runtime import request_ids
from kvwatch.engine_hooks.sglang.id_hooks import AliasHooks
from tests.rig.parts import Request
from tests.unit.hooks.test_ledger import admit, start, steps

pytestmark = pytest.mark.usefixtures("without_sglang")


def leak(engine, tokens, rid="reader"):
    engine.allocator.clear()
    engine.receive(Request(rid, [1] * tokens, [7] * 3), lands=False)
    steps(engine, 2)
    return engine.findings[-1].exposure


def named(exposure):
    return {victim.request_id: victim.tokens for victim in exposure.victims}


def test_each_slot_counts_for_the_last_who_wrote_it():
    engine = start(sharing=False, mode=Mode.OBSERVE)
    engine.rank.dispatcher.add(AliasHooks())
    for rid, prompt in (("long", 19), ("middle", 10), ("short", 3)):
        engine.allocator.clear()
        admit(engine, request_ids.alias(rid, f"{rid} & co"), answer=2, prompt=prompt)

    exposure = leak(engine, 24)

    assert named(exposure) == {"long": 9, "middle": 7, "short": 3}
    assert [victim.tenant for victim in exposure.victims] == [
        "long & co",
        "middle & co",
        "short & co",
    ]
    assert (exposure.unnamed_tokens, exposure.is_partial) == (0, False)


def test_the_rest_of_a_page_that_was_copied_in_is_nobodys_that_is_known():
    engine = start(sharing=False)
    engine.receive(Request("handed", [2] * 5, [7] * 3))
    engine.step()

    exposure = leak(engine, 8)

    assert (named(exposure), exposure.unnamed_tokens) == ({"handed": 6}, 2)


def test_a_transfer_that_was_cut_short_is_named_and_leaves_the_list_open():
    engine, aborted = start(sharing=False), Request("aborted", [2] * 8)
    engine.reserve(aborted)
    engine.release(aborted, insert=False)

    exposure = leak(engine, 8)

    assert (named(exposure), exposure.unnamed_tokens) == ({"aborted": 8}, 8)


def test_scrubbed_pages_are_nobodys():
    engine = start(sharing=False, scrub=True)
    admit(engine, "gone", answer=2)

    assert named(leak(engine, 8)) == {}


def test_a_request_that_is_forgotten_leaves_the_list_open(monkeypatch):
    monkeypatch.setattr(authors, "REMEMBERED_REQUESTS", 1)
    engine = start(sharing=False)
    admit(engine, "gone", answer=2)

    exposure = leak(engine, 8)

    assert (named(exposure), exposure.unnamed_tokens) == ({}, 8)


def test_no_choice_of_ids_makes_a_finding_too_large_to_read():
    engine = start()
    known = engine.kv.tracker.authors
    for serial in range(1, 3000):
        seq = Request("", [])
        seq.id, seq.tenant = f"{serial}" + "\U0001f600" * 500, "\U0001f600" * 200
        known.meet(serial, seq)

    exposure = known.exposure(dict.fromkeys(range(1, 3000), 2), is_partial=False)

    assert len(json.dumps(exposure, default=records._fields)) < 250_000
    assert exposure.unnamed_tokens == 2 * (2999 - len(exposure.victims)) > 0
