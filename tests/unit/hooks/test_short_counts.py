"""A count may be short only if the transfer was, and only the deployment's fault may disable."""

import dataclasses
import threading

import pytest

from kvwatch.core import stamp as wire
from kvwatch.core.control import Mode
from kvwatch.engine_hooks.sglang.transports import FAILED, SUCCESS
from tests.unit.hooks.handoffs import INPUT_LIMIT, ROW, Nodes, Transfer
from tests.unit.hooks.test_handoff import kinds

AT_THE_LIMIT = list(range(500, 500 + INPUT_LIMIT))
moments = pytest.mark.parametrize("moment", ["pages", "row"])


@moments
@pytest.mark.parametrize("chunk_pages", [2, 99])
@pytest.mark.parametrize(
    ("options", "sending"),
    [({}, {}), ({"hashing": False}, {}), ({"state": "mamba"}, {}), ({}, {"decode_tp": 2})],
)
def test_a_request_aborted_on_prefill_fails_and_raises_nothing(
    moment, chunk_pages, options, sending
):
    nodes = Nodes(**options)

    transfer = Transfer(nodes).deliver(abort_before=moment, chunk_pages=chunk_pages, **sending)

    assert transfer.vote() == FAILED
    assert (nodes.findings(), nodes.outcomes("length")) == ([], {"aborted": 1})
    assert "unwritten_pages" not in nodes.reporter.counters().totals


def test_an_aborted_request_that_observe_mode_serves_is_a_warning():
    nodes = Nodes()
    nodes.reporter.mode = Mode.OBSERVE

    assert Transfer(nodes).deliver(abort_before="pages").vote() == SUCCESS
    assert kinds(nodes) == [("mispaired_request", False)]


@moments
def test_a_reader_that_knows_no_aborts_also_fails_the_request_without_disabling(moment):
    nodes = Nodes()
    transfer = Transfer(nodes).deliver(abort_before=moment)
    stamp = wire.decode(transfer.room, nodes.metadata.bootstrap_room[ROW, 1:].tolist())

    nodes.sender._write(0, transfer.room, dataclasses.replace(stamp, unhashed=None))

    assert transfer.land_row().vote() == FAILED
    assert kinds(nodes) == [("mispaired_request", True)]


@moments
@pytest.mark.parametrize("fault", ["stub", "trimmed"])
def test_an_abort_hides_no_send_that_was_short_anyway(moment, fault):
    nodes = Nodes()
    transfer = Transfer(nodes, INPUT_LIMIT + 20)
    if fault == "stub":
        transfer.reject_on_prefill()

    transfer.deliver(abort_before=moment, trimmed=fault == "trimmed")

    assert transfer.vote() == FAILED
    assert kinds(nodes) == [("unwritten_pages", True)]


def test_a_model_without_kv_buffers_raises_nothing_and_has_its_state_checked():
    nodes = Nodes(state="mamba", prefill_bytes=(), decode_bytes=())
    assert Transfer(nodes).deliver().final_vote() == SUCCESS
    assert (nodes.findings(), nodes.outcomes("checksum")) == ([], {"no_kv_buffers": 1})

    stale = Transfer(nodes).deliver()
    nodes.decode.state[0][7] = 0
    assert stale.final_vote() == FAILED
    stub = Transfer(nodes, INPUT_LIMIT + 20)
    stub.reject_on_prefill()
    assert stub.deliver().final_vote() == FAILED
    assert kinds(nodes) == [("checksum_mismatch", True), ("unwritten_pages", True)]


def test_a_rank_that_leaves_the_pages_to_another_raises_nothing():
    nodes = Nodes()
    wider = {"attn_tp_size": 2, "is_mla_backend": True, "is_hybrid_mla_backend": True}

    assert Transfer(nodes).deliver(**wider).final_vote() == SUCCESS
    assert nodes.outcomes("checksum") == {"unsupported_parallelism": 1}


def test_a_chunk_that_cannot_be_tied_to_its_request_is_blindness(monkeypatch):
    nodes = Nodes()
    created = nodes.sender.after_queue_chunk

    def on_another_thread(*arguments):
        thread = threading.Thread(target=created, args=arguments)
        thread.start()
        thread.join()

    monkeypatch.setattr(nodes.sender, "after_queue_chunk", on_another_thread)

    assert Transfer(nodes).deliver().final_vote() == SUCCESS
    assert kinds(nodes) == [("blind", False)]


@pytest.mark.parametrize("cached", [0, 16])
def test_a_prompt_that_prefills_tokenizer_truncated_is_a_leak(cached):
    nodes = Nodes(auto_truncate=True)

    transfer = Transfer(nodes, INPUT_LIMIT + 20, cached=cached, on_prefill=AT_THE_LIMIT).deliver()

    assert transfer.vote() == FAILED
    (finding,) = nodes.findings()
    assert finding["kind"] == "unwritten_pages"
    assert "--allow-auto-truncate" in finding["detail"]


@pytest.mark.parametrize(
    ("auto_truncate", "on_prefill"),
    [(False, AT_THE_LIMIT), (True, AT_THE_LIMIT[:-1]), (True, AT_THE_LIMIT[::-1])],
    ids=["truncation is off", "below the limit", "another prompt"],
)
def test_a_shorter_prompt_that_the_caller_gave_prefill_is_no_leak(auto_truncate, on_prefill):
    nodes = Nodes(auto_truncate=auto_truncate)

    assert Transfer(nodes, INPUT_LIMIT + 20, on_prefill=on_prefill).deliver().vote() == FAILED
    assert kinds(nodes) == [("mispaired_request", True)]


@pytest.mark.parametrize(
    ("decode_tokens", "bad_field"),
    [(INPUT_LIMIT, True), (INPUT_LIMIT + 3, True), (INPUT_LIMIT + 3, False)],
)
def test_no_caller_disables_roles_that_truncate_to_the_same_limit(decode_tokens, bad_field):
    nodes = Nodes(auto_truncate=True)
    transfer = Transfer(nodes, decode_tokens, on_prefill=AT_THE_LIMIT)
    transfer.decode_req.req.kv.kv_committed_len = INPUT_LIMIT
    transfer.reserve(0)
    if bad_field:
        transfer.reject_on_prefill()

    assert transfer.deliver().vote() == FAILED
    assert kinds(nodes) == [("mispaired_request", True)]


def test_media_that_prefill_rejects_for_their_length_are_a_leak_though_it_truncates_text():
    nodes = Nodes(auto_truncate=True)
    transfer = Transfer(nodes, INPUT_LIMIT + 20)
    transfer.prefill_req.multimodal_inputs = object()
    transfer.reject_on_prefill()

    assert transfer.deliver().vote() == FAILED
    assert kinds(nodes) == [("unwritten_pages", True)]
