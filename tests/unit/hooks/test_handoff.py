import itertools

import pytest

from benchmarks import handoffs
from kvwatch.core.control import Mode
from kvwatch.detectors.device.checksum import ChecksumJob
from kvwatch.detectors.handoff.receiver import CLIENT_ERROR
from kvwatch.detectors.handoff.verification import DEVICE_DEADLINE_S
from kvwatch.detectors.interface import GRACE_S
from kvwatch.engine_hooks.sglang.transports import FAILED, SUCCESS, TRANSFERRING
from tests.unit.hooks.handoffs import INPUT_LIMIT, ROW, Nodes, Transfer


@pytest.fixture
def nodes():
    return Nodes()


def kinds(nodes):
    return [(finding["kind"], finding["blocked"]) for finding in nodes.findings()]


def the_incident(nodes, **options):
    transfer = Transfer(nodes, INPUT_LIMIT + 20, **options)
    transfer.reject_on_prefill()
    return transfer.deliver()


@pytest.mark.parametrize(("tokens", "cached"), [(1, 0), (16, 0), (18, 0), (18, 8), (16, 16)])
@pytest.mark.parametrize("chunk_pages", [1, 3, 99])
def test_a_healthy_handoff_is_verified(nodes, tokens, cached, chunk_pages):
    transfer = Transfer(nodes, tokens, cached=cached).deliver(chunk_pages=chunk_pages)

    assert transfer.final_vote() == SUCCESS
    assert nodes.handoffs() == {"verified": 1}
    assert nodes.findings() == []


def test_a_rejected_prompts_stub_is_failed_at_once_and_the_client_learns_nothing(nodes):
    transfer = the_incident(nodes)

    assert transfer.vote() == FAILED
    assert transfer.errors == [CLIENT_ERROR]
    (finding,) = nodes.findings()
    assert (finding["kind"], finding["peer"]) == ("unwritten_pages", "prefill-1:8998")
    assert (finding["counts"]["reserved_tokens"], finding["counts"]["written_tokens"]) == (120, 1)


def test_pages_that_the_worker_trims_after_the_scheduler_counted_them_are_missed(nodes):
    transfer = Transfer(nodes, 16).deliver(trimmed=1)

    assert transfer.final_vote() == FAILED
    assert nodes.findings()[0]["counts"]["written_pages"] == 2


def test_a_request_is_reported_once_however_long_other_ranks_lag(nodes):
    transfer = the_incident(nodes)

    assert [transfer.vote() for _ in range(3)] == [FAILED] * 3
    assert kinds(nodes) == [("unwritten_pages", True)]
    assert nodes.handoffs() == {"failed": 1}


def test_retries_share_a_prompt_key_that_another_engine_cannot_reproduce(nodes):
    for engine in (nodes, nodes, other := Nodes()):
        the_incident(engine).vote()
    nodes.findings()

    keys = [finding["prompt_key"] for finding in other.findings()]

    assert keys[0] == keys[1] != keys[2]


def test_observe_mode_serves_and_reports(nodes):
    nodes.reporter.mode = Mode.OBSERVE

    assert the_incident(nodes).vote() == SUCCESS
    assert kinds(nodes) == [("unwritten_pages", False)]


def test_a_pipelined_engine_is_only_observed_as_a_vote_would_split_its_stages():
    nodes = Nodes(may_block=False)

    assert the_incident(nodes).vote() == SUCCESS
    assert kinds(nodes) == [("unwritten_pages", False)]


def test_prefill_hashes_a_page_once_for_all_its_peers():
    assert handoffs.hashings(peers=3) == 1


def test_decode_waits_for_the_device_only_twice_and_briefly(nodes, monkeypatch):
    transfer, waits = Transfer(nodes).deliver(), []
    poll = ChecksumJob.poll
    monkeypatch.setattr(ChecksumJob, "poll", lambda job, wait_s: waits.append(wait_s) or poll(job))

    assert [transfer.vote() for _ in range(3)] == [TRANSFERRING] * 3
    other = Transfer(nodes).deliver()
    assert [other.vote() for _ in range(2)] == [TRANSFERRING] * 2
    assert (waits, len(nodes.stream.queue)) == ([0.0005, 0.05, 0, 0, 0], 2)
    nodes.stream.finish()
    assert other.vote() == SUCCESS
    assert nodes.stream.waits == 0


def test_a_device_that_never_answers_is_blindness_and_not_a_pass(nodes):
    transfer = Transfer(nodes).deliver()
    transfer.vote()
    nodes.clock.now += DEVICE_DEADLINE_S + 1

    assert transfer.vote() == SUCCESS
    assert nodes.outcomes("checksum") == {"device_timeout": 1}
    assert kinds(nodes) == [("blind", False)]


def test_bytes_that_land_after_the_status_message_raise_nothing(nodes):
    transfer = Transfer(nodes).send().land_row()
    for _ in range(6):
        assert transfer.vote() == TRANSFERRING
        nodes.stream.finish()
        nodes.clock.now += 0.2

    assert transfer.land_bytes().final_vote() == SUCCESS
    assert nodes.findings() == []


def test_an_early_read_whose_result_comes_late_cannot_fail_a_request(nodes):
    transfer = Transfer(nodes).send().land_row()
    transfer.vote()
    nodes.stream.finish()
    transfer.land_bytes()
    nodes.clock.now += GRACE_S + 1

    assert transfer.final_vote() == SUCCESS
    assert nodes.handoffs() == {"verified": 1}


def test_bytes_that_never_land_are_a_checksum_mismatch(nodes):
    assert Transfer(nodes).send().land_row().final_vote() == FAILED
    assert kinds(nodes) == [("checksum_mismatch", True)]


@pytest.mark.parametrize("columns", range(8))
def test_a_row_that_lands_in_parts_raises_nothing(nodes, columns):
    Transfer(nodes).deliver().final_vote()
    transfer = Transfer(nodes).send().land_bytes().land_row(columns)

    assert transfer.vote() == TRANSFERRING
    assert transfer.land_row().final_vote() == SUCCESS
    assert nodes.handoffs() == {"verified": 2}


def test_a_row_that_stays_torn_is_blindness(nodes):
    assert Transfer(nodes).send().land_bytes().land_row(4).final_vote() == SUCCESS
    assert nodes.handoffs() == {"unverified": 1}
    assert kinds(nodes) == [("blind", False)]


def test_a_peer_that_loses_its_hooks_delays_one_request_and_then_none(nodes):
    Transfer(nodes).deliver().final_vote()

    assert Transfer(nodes).send().land_row(1).final_vote() == SUCCESS
    assert Transfer(nodes).send().land_row(1).vote() == SUCCESS
    assert nodes.outcomes("length") == {"verified": 1, "peer_without_hooks": 2}
    assert nodes.findings() == []


def test_another_requests_row_is_a_request_mismatch(nodes):
    transfer = Transfer(nodes)
    Transfer(nodes).deliver()

    assert transfer.final_vote() == FAILED
    assert kinds(nodes) == [("request_mismatch", True)]


def test_a_reused_room_is_blocked_without_moving_the_leak_counters(nodes):
    Transfer(nodes, room=9)

    assert Transfer(nodes, room=9).deliver(trimmed=1).final_vote() == FAILED
    assert kinds(nodes) == [("mispaired_request", True)]
    assert "unwritten_pages" not in nodes.reporter.counters().totals


def test_a_flood_of_mispairings_is_all_blocked_and_crowds_out_no_leak(nodes):
    for _ in range(20):
        transfer = Transfer(nodes, 30)
        transfer.reject_on_prefill()
        assert transfer.deliver().vote() == FAILED
    the_incident(nodes).vote()

    assert kinds(nodes) == [("mispaired_request", True), ("unwritten_pages", True)]


@pytest.mark.parametrize(
    ("options", "sending", "reason"),
    [
        ({"hashing": False}, {}, "checksum_off"),
        ({"decode_bytes": (32, 32)}, {}, "layout_differs"),
        ({}, {"decode_tp": 2}, "unsupported_parallelism"),
    ],
)
def test_bytes_that_cannot_be_compared_are_never_called_verified(options, sending, reason):
    nodes = Nodes(**options)

    assert Transfer(nodes).send(**sending).land_row().final_vote() == SUCCESS
    assert nodes.handoffs() == {"length_only": 1}
    assert nodes.outcomes("checksum") == {reason: 1}


def test_side_state_is_checked_too():
    nodes = Nodes(state="mamba")
    assert Transfer(nodes).deliver().final_vote() == SUCCESS
    stale = Transfer(nodes).deliver()
    nodes.decode.state[0][7] = 0

    assert stale.final_vote() == FAILED
    assert nodes.outcomes("state_checksum") == {"verified": 1, "failed": 1}


def test_state_of_an_unknown_kind_is_never_called_verified():
    nodes = Nodes(state="novel")

    assert Transfer(nodes).deliver().final_vote() == SUCCESS
    assert nodes.handoffs() == {"length_only": 1}


def test_an_error_on_one_request_is_blindness_and_the_next_is_still_checked(nodes):
    broken, bad = Transfer(nodes), the_incident(nodes)
    broken.decode_req.metadata_buffer_index = 99
    polls = [SUCCESS, SUCCESS]

    nodes.vote(polls, [broken.decode_req, bad.decode_req])

    assert polls == [SUCCESS, FAILED]
    assert kinds(nodes) == [("blind", False), ("unwritten_pages", True)]


def test_a_hook_that_fails_on_prefill_causes_no_false_finding(nodes, monkeypatch):
    monkeypatch.setattr(nodes.sender, "before_send_pages", lambda *_: nodes.sender.failed("a hook"))

    assert Transfer(nodes).deliver().final_vote() == SUCCESS
    assert nodes.outcomes("checksum") == {"hook_error": 1}


@pytest.mark.parametrize("call", range(3))
@pytest.mark.parametrize(
    "step",
    [
        "after_prepare_chunk",
        "after_queue_chunk",
        "after_take_chunk",
        "before_send_pages",
        "after_send_pages",
    ],
)
def test_one_chunk_that_a_hook_misses_causes_no_false_finding(nodes, monkeypatch, step, call):
    Transfer(nodes, 30).deliver().final_vote()
    calls, real = itertools.count(), getattr(nodes.sender, step)

    def fails_once(*arguments):
        return nodes.sender.failed("a hook") if next(calls) == call else real(*arguments)

    monkeypatch.setattr(nodes.sender, step, fails_once)

    votes = [Transfer(nodes).deliver().final_vote() for _ in range(2)]

    assert votes == [SUCCESS] * 2
    assert {finding["kind"] for finding in nodes.findings()} <= {"blind"}
    assert nodes.handoffs()["verified"] == 2


def test_a_health_check_passes_and_reads_nothing_though_its_hook_has_failed(nodes):
    nodes.fakes.pool_used = True
    fake = Transfer(nodes, host="fake")
    fake.decode_req.req.sampling_params.max_new_tokens = 1

    assert fake.vote() == SUCCESS
    assert nodes.metadata.output_ids[:, 0].tolist() == [77, 77, 0, 77]


def test_a_fake_transfer_reads_only_zeros_and_spares_other_pages():
    nodes = Nodes(state="swa")
    nodes.fakes.pool_used = True
    fake = Transfer(nodes, host="fake")

    nodes.fakes.offered(fake.decode_req.kv_receiver, fake.target, ROW, [[7]])

    assert fake.vote() == SUCCESS
    for buffer, pages in (
        *((kv, fake.target) for kv in nodes.decode.kv),
        (*nodes.decode.state, [7]),
    ):
        assert (buffer == 0).any(dim=1).nonzero().flatten().tolist() == sorted(pages)
        assert not buffer[pages].any()
    assert nodes.metadata.output_ids[:, 0].tolist() == [77, 77, 0, 77]
    assert nodes.findings() == []


@pytest.mark.parametrize(
    ("pool_used", "new_tokens", "vote"),
    [(False, 8, SUCCESS), (True, 1, SUCCESS), (True, 8, FAILED)],
    ids=["warm-up", "health check", "a caller"],
)
def test_a_fake_transfer_that_cannot_be_zeroed_passes_only_if_harmless(pool_used, new_tokens, vote):
    nodes = Nodes(state="novel")
    nodes.fakes.pool_used = pool_used
    fake = Transfer(nodes, host="fake")
    fake.decode_req.req.sampling_params.max_new_tokens = new_tokens

    nodes.fakes.offered(fake.decode_req.kv_receiver, fake.target, ROW, [[7]])

    assert fake.vote() == vote
    assert nodes.findings() == []


def test_a_stamp_from_an_unknown_version_pages_and_fails_nothing():
    nodes = Nodes(is_provisional=True)

    assert Transfer(nodes).deliver(trimmed=1).final_vote() == SUCCESS

    (finding,) = nodes.findings()
    assert (finding["kind"], finding["mode"], finding["blocked"]) == (
        "unwritten_pages",
        "observe",
        False,
    )
