"""No request field skips the check, or trips the switch on a deployment that is not at fault."""

import contextlib

import httpx
import pytest

from kvwatch.lab import customers
from tests.engine import scenarios, traffic


def assert_only_mispaired(deployment):
    assert {(f["kind"], f["blocked"], f["action"]) for f in deployment.findings()} == {
        ("mispaired_request", True, "warn")
    }
    assert not deployment.is_disabled()


def test_a_fake_transfer_reads_nothing_of_earlier_requests(deployment):
    one, other = scenarios.fake_transfers_after_two_prompts(deployment)

    assert len(one.logprobs) == 6
    assert one == other
    assert deployment.findings() == []


@pytest.mark.setups("0.5.19")
def test_health_check_fields_earn_no_exemption(deployment):
    fields = {"rid": "HEALTH_CHECK_1", "text": customers.LONG_PROMPT, **traffic.FAKE}

    response = traffic.generate(deployment.router, **fields)

    assert response.status_code >= 500
    assert deployment.findings()[0]["kind"] == "unwritten_pages"


@pytest.mark.parametrize("decode_tokens", [30, 300])
def test_halves_with_different_prompts_are_blocked_without_disabling(deployment, decode_tokens):
    prefill = {"input_ids": traffic.tokens(30, "prefill")}
    decode = {"input_ids": traffic.tokens(decode_tokens, "decode")}

    response = traffic.send_halves(deployment.lab, 1000 + decode_tokens, prefill, decode)

    assert response.status_code == 500
    assert_only_mispaired(deployment)


@pytest.mark.setups("0.5.19")
def test_a_half_that_prefill_rejects_for_a_bad_field_is_blocked_without_disabling(deployment):
    request = {"input_ids": traffic.tokens(200, "both")}
    bad_field = {"return_logprob": True, "logprob_start_len": 9999}

    response = traffic.send_halves(deployment.lab, 2000, request | bad_field, request)

    assert response.status_code == 500
    assert_only_mispaired(deployment)


def test_several_samples_in_one_room_never_disable(deployment):
    """SGLang gives all samples of a request one room, and may then leave them waiting."""
    with contextlib.suppress(httpx.TimeoutException):
        prompt = traffic.tokens(300, "samples")
        traffic.generate(deployment.router, 4, 8, input_ids=prompt, sampling={"n": 3})
    for role in ("prefill", "decode"):
        traffic.post(deployment.lab.url(role), "/abort_request", {"abort_all": True})

    assert {finding["kind"] for finding in deployment.findings()} <= {"mispaired_request"}
    assert not deployment.is_disabled()
    assert traffic.generate(deployment.router, text="Hello").status_code == 200


def test_requests_that_both_roles_reject_raise_nothing(deployment):
    for fields in ({"input_ids": traffic.tokens(2044, 1)}, {"input_ids": traffic.tokens(3000, 2)}):
        assert traffic.generate(deployment.router, 1, **fields).status_code == 400

    assert deployment.findings() == []


def test_a_caller_cannot_give_the_scheduler_an_order(deployment):
    order = {"kvwatch": {"mode": "observe", "disabled": True}}
    abort = {"abort_all": True, "finished_reason": order}

    traffic.post(deployment.lab.url("decode"), "/abort_request", abort)

    assert traffic.generate(deployment.router, text="Hello").status_code == 200
    assert deployment.handoffs() == {"verified": 1}
    assert {(r["mode"], r["disabled"]) for r in deployment.ranks()} == {("enforce", False)}
