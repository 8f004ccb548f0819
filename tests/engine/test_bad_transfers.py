import pytest

from kvwatch.lab import customers
from kvwatch.lab.faults import Fault
from tests.engine import scenarios, traffic
from tests.engine.setups import EAGLE, IN_PARTS, PAGED, SHORT_POOL


def assert_no_token(response):
    assert response.status_code >= 500
    assert "output_ids" not in response.text


@pytest.mark.setups(*PAGED, "mla-nixl", *EAGLE)
def test_a_transfer_that_skips_pages_is_blocked_and_disables_the_model(deployment):
    deployment.lab.inject(Fault.SKIP_PAGES)

    assert_no_token(traffic.generate(deployment.router, input_ids=traffic.tokens(200, "skip")))

    finding = deployment.findings()[0]
    assert (finding["kind"], finding["blocked"]) == ("unwritten_pages", True)
    assert finding["counts"] == {
        "reserved_tokens": 200,
        "written_tokens": 96,
        "reserved_pages": 13,
        "written_pages": 6,
        "unwritten_pages": 7,
    }
    assert deployment.is_disabled()


@pytest.mark.setups(*PAGED, *EAGLE)
@pytest.mark.parametrize("fault", [Fault.WRONG_BYTES, Fault.LOSE_PAGES])
def test_wrong_bytes_are_blocked_and_enter_no_cache(deployment, fault):
    expected = deployment.baseline["257 tokens"][0]
    traffic.flush_caches(deployment.lab)
    traffic.greedy_output(deployment.router, "chunked")  # leaves other data in the pages
    traffic.flush_caches(deployment.lab)
    deployment.lab.inject(fault)

    assert_no_token(traffic.post(deployment.router, "/generate", traffic.GREEDY["257 tokens"]))

    findings = deployment.findings()
    assert {(f["kind"], f["blocked"], f["action"]) for f in findings} == {
        ("checksum_mismatch", True, "page")
    }
    assert len(findings) > 1, "the router was meant to retry"
    assert len({finding["incident"] for finding in findings}) == 1
    # Decode has a prefix cache here, so pages that had entered it would now be read.
    deployment.lab.inject(None)
    assert traffic.greedy_output(deployment.router, "257 tokens")[0] == expected


@pytest.mark.setups("0.5.19", "mla-nixl", ci=())
def test_wrong_bytes_are_blocked_in_any_pool_and_over_any_transport(deployment):
    deployment.lab.inject(Fault.WRONG_BYTES)

    # Few pages, as Mooncake over TCP fails a batch of thousands of scattered copies.
    prompt = traffic.tokens(3 * deployment.lab.spec.page_size, "bytes")
    assert_no_token(traffic.generate(deployment.router, input_ids=prompt))

    assert {(f["kind"], f["blocked"]) for f in deployment.findings()} == {
        ("checksum_mismatch", True)
    }


@pytest.mark.setups(*SHORT_POOL)
def test_block_mode_fails_the_request_and_its_retries_as_one_incident(deployment):
    deployment.set_mode("block")

    reply = customers.complete(deployment.router, customers.LONG_PROMPT)

    assert (reply.status, reply.text) == (500, None)
    findings = deployment.findings()
    assert len({finding["request_id"] for finding in findings}) == 5
    assert len({finding["incident"] for finding in findings}) == 1
    assert not deployment.is_disabled()
    assert customers.complete(deployment.router, "Hello", 2).status == 200


@pytest.mark.setups("0.5.19")
def test_a_blocked_stream_carries_no_token_and_nothing_about_the_cause(deployment):
    request = {"text": customers.LONG_PROMPT, "stream": True}

    frames = list(traffic.frames(traffic.generate(deployment.router, **request)))

    assert [(frame["text"], frame["output_ids"]) for frame in frames] == [("", [])]
    reason = frames[0]["meta_info"]["finish_reason"]
    assert (reason["type"], reason["status_code"]) == ("abort", 500)
    assert reason["message"].endswith("the KV cache handoff could not be verified")
    deployment.wait_until_disabled()


@pytest.mark.setups("tp3")
def test_a_fault_on_one_rank_fails_the_request_on_all(deployment):
    deployment.lab.inject(Fault.WRONG_BYTES, rank=2)

    assert_no_token(traffic.generate(deployment.router, input_ids=traffic.tokens(50, "rank")))

    assert {(f["kind"], f["rank"]) for f in deployment.findings()} == {("checksum_mismatch", 2)}
    deployment.lab.inject(None)
    assert traffic.generate(deployment.router, text="Hello").status_code == 200


@pytest.mark.setups(*IN_PARTS)
@pytest.mark.parametrize(
    ("fault", "kind"),
    [(Fault.WRONG_BYTES, "checksum_mismatch"), (Fault.SKIP_PAGES, "unwritten_pages")],
)
def test_a_bad_part_from_one_sender_gives_no_token(blocking, fault, kind):
    right, _ = scenarios.unharmed(blocking)

    stopped = scenarios.with_a_bad_transfer(blocking, fault)

    assert stopped.failed and stopped.tokens == []
    assert {(f["kind"], f["blocked"]) for f in blocking.findings()} == {(kind, True)}
    assert scenarios.victim(blocking, "again").tokens == right.tokens


@pytest.mark.setups("unknown")
def test_an_unknown_version_only_reports_until_a_version_is_assumed(deployment, monkeypatch):
    assert not scenarios.with_a_bad_transfer(deployment, Fault.SKIP_PAGES).failed

    (finding,) = deployment.findings()
    assert (finding["kind"], finding["blocked"]) == ("unwritten_pages", False)
    assert (finding["action"], finding["action_if_enforced"]) == ("page", "disable")
    assert not deployment.is_disabled()

    with monkeypatch.context() as patch:
        patch.setitem(deployment.lab.spec.engine_env, "KVWATCH_ASSUME_VERSION", "1.0.1")
        deployment.restart(*deployment.lab.roles)

    assert scenarios.with_a_bad_transfer(deployment, Fault.SKIP_PAGES).failed
    deployment.wait_until_disabled()
    deployment.restart(*deployment.lab.roles)


@pytest.mark.setups("dsa", "window")
def test_wrong_bytes_in_an_index_or_a_window_give_no_token(deployment):
    stopped = scenarios.with_a_bad_transfer(deployment, Fault.WRONG_STATE)

    assert stopped.failed and stopped.tokens == []
    assert {(f["kind"], f["blocked"]) for f in deployment.findings()} == {
        ("checksum_mismatch", True)
    }
