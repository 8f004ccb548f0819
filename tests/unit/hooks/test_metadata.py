"""The handoff's first token, and the pages that prefill sends."""

import pytest

from kvwatch.core.findings import Kind
from kvwatch.engine_hooks.sglang.record import record_of
from kvwatch.engine_hooks.sglang.transports import FAILED, SUCCESS, TRANSFERRING
from tests.unit.hooks.handoffs import FIRST_TOKEN, ROW, Nodes, Transfer
from tests.unit.hooks.test_ledger import SIZE, admit, slots_of, start

pytestmark = pytest.mark.usefixtures("without_sglang")


@pytest.fixture
def nodes(folder):
    return Nodes()


def kinds(nodes):
    return [finding["kind"] for finding in nodes.findings()]


@pytest.mark.parametrize("buffer", ["output_ids", "output_top_logprobs_idx"])
def test_a_row_that_stays_anothers_fails_the_handoff(nodes, buffer):
    transfer = Transfer(nodes).deliver()

    getattr(nodes.metadata, buffer)[ROW, 0] += 1

    assert (transfer.final_vote(), kinds(nodes)) == (FAILED, ["request_mismatch"])


def test_the_last_handoffs_token_is_waited_out(nodes):
    assert Transfer(nodes).deliver().final_vote() == SUCCESS
    earlier, transfer = nodes.metadata.output_ids[ROW].clone(), Transfer(nodes).deliver()

    nodes.metadata.output_ids[ROW] = earlier
    for _ in range(3):
        nodes.stream.finish()
        assert transfer.vote() == TRANSFERRING

    assert (transfer.land_row().final_vote(), kinds(nodes)) == (SUCCESS, [])
    assert nodes.outcomes("metadata") == {"verified": 2}


def test_prefill_sends_nothing_that_an_earlier_request_left_in_the_row(nodes):
    Transfer(nodes).deliver()

    assert not nodes.metadata.output_top_logprobs_idx[ROW].any()


def test_older_hooks_on_prefill_are_named_and_keep_the_length_check():
    nodes = Nodes(prefill_bytes=(32, 32))
    transfer = Transfer(nodes).send().land_row()

    nodes.metadata.output_ids[ROW, 1:] = 0

    assert (transfer.final_vote(), kinds(nodes)) == (SUCCESS, [])
    assert nodes.outcomes("length") == {"verified": 1}
    assert nodes.outcomes("checksum") == nodes.outcomes("metadata") == {"peer_with_older_hooks": 1}


@pytest.mark.parametrize("token", [FIRST_TOKEN, 5])
def test_another_token_than_the_verified_one_is_put_right(nodes, token):
    transfer = Transfer(nodes).deliver()
    transfer.final_vote()
    transfer.decode_req.req.output_ids.append(token)

    nodes.receiver.after_take_row(None, None, transfer.decode_req)

    assert transfer.decode_req.req.output_ids == [FIRST_TOKEN]
    assert kinds(nodes) == ["request_mismatch"] * (token != FIRST_TOKEN)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_pages_that_are_released_while_they_wait_are_not_served(nodes, is_aborted):
    transfer = Transfer(nodes)

    def release(manager):
        if is_aborted:
            manager.request_status[transfer.room] = FAILED
        nodes.sender.before_release(transfer.prefill_req)

    assert transfer.deliver(while_queued=release).final_vote() == FAILED
    assert kinds(nodes) == ["foreign_page"] * 2 * (not is_aborted)


def test_the_transport_must_have_been_given_the_requests_own_pages():
    engine = start(role="prefill")
    victim, other = admit(engine, "victim"), admit(engine, "other")
    seq = record_of(victim)

    def fault_after_sending(req):
        pages = (slots_of(engine, req, 1)[:1] // SIZE).numpy()
        return engine.kv.fault_after_sending(seq, [(pages, engine.kv.binding_of(seq))])

    assert [fault_after_sending(req) for req in (victim, other)] == [None, Kind.FOREIGN_PAGE]
