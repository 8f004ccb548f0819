"""Faults after the handoff.

The engine's own audit of its pool is on, and ends it if the hooks leave a page too few or too many.
"""

import concurrent.futures

import pytest

from kvwatch.lab.faults import VICTIM, Fault
from kvwatch.lab.process import wait_until
from tests.engine import scenarios, traffic
from tests.engine.setups import EAGLE, IN_CI, PAGED, SINGLE, SPECULATIVE, STATE, VERSIONS

_EVERY = (*VERSIONS, *SINGLE, "mla-nixl", *SPECULATIVE)
everywhere = pytest.mark.setups(*_EVERY, ci=("1.0.1", "single"))
over_mooncake = pytest.mark.setups(*VERSIONS, *EAGLE, ci=("1.0.1",))


def assert_caught(deployment, kind, request_id=VICTIM):
    findings = deployment.findings()
    assert {(f["kind"], scenarios.name_in(f["request_id"]), f["blocked"]) for f in findings} == {
        (kind, request_id, True)
    }
    assert {finding["action_if_enforced"] for finding in findings} == {"disable"}
    return findings[0]


def assert_stopped_in_time(deployment, struck, bystander):
    right, right_bystander = scenarios.unharmed(deployment)
    assert struck.failed
    assert struck.tokens == right.tokens[: len(struck.tokens)] != right.tokens
    assert not struck.differs_from(right)
    assert len(struck.logprobs) <= len(struck.tokens)
    assert (bystander.tokens, bystander.ending) == (right_bystander.tokens, right_bystander.ending)
    # With no flush in between, so the victim's pages would be found if they were still cached.
    assert scenarios.victim(deployment, "again").tokens == right.tokens


@pytest.mark.setups(*_EVERY, "dp2", ci=(*IN_CI, "eagle-on-decode"))
def test_freeing_a_running_requests_pages_fails_it_before_its_next_token(blocking):
    scenarios.unharmed(blocking)

    struck, bystander = scenarios.beside_a_bystander(
        blocking, Fault.FREE_LIVE_PAGES, blocking.reader
    )

    assert_stopped_in_time(blocking, struck, bystander)
    # The step in flight was computed before the free.
    assert len(struck.tokens) <= (10 if blocking.lab.spec.speculation else 4)
    assert_caught(blocking, "foreign_page")


@over_mooncake
@pytest.mark.parametrize("tokens", [100, 600], ids=["after the last chunk", "between chunks"])
def test_pages_freed_on_prefill_fail_the_handoff(blocking, tokens):
    prompt = {"input_ids": traffic.tokens(tokens, "freed"), "stream": True}
    blocking.lab.inject(Fault.FREE_LIVE_PAGES, "prefill", delay_s=0.2)

    frames = list(
        traffic.frames(traffic.generate(blocking.router, rid=scenarios.rid(VICTIM), **prompt))
    )

    assert [frame["output_ids"] for frame in frames] == [[]]
    found = {(f["kind"], f["role"], f["blocked"]) for f in blocking.findings()}
    assert found - {("double_free", "prefill", False)} == {
        ("foreign_page", role, True) for role in ("prefill", "decode")
    }
    blocking.lab.inject(None)
    assert traffic.generate(blocking.router, input_ids=prompt["input_ids"]).status_code == 200


@over_mooncake
def test_a_late_write_is_found_while_its_victim_still_decodes(blocking):
    right, right_bystander = scenarios.unharmed(blocking)

    traffic.flush_caches(blocking.lab)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        blocking.lab.inject(Fault.LATE_WRITE, "prefill")
        bystanders = []

        def join():
            blocking.lab.inject(None)
            bystanders.append(pool.submit(scenarios.bystander, blocking))

        struck = scenarios.victim(blocking, tokens=1900, started=join)

    assert struck.failed
    assert bystanders[0].result().tokens == right_bystander.tokens
    assert scenarios.victim(blocking, "again").tokens == right.tokens
    assert_caught(blocking, "late_write")
    assert "kvwatch_late_write_delay_steps{" in blocking.decode.get("/metrics").text


@everywhere
def test_a_double_free_is_reported_and_mended_before_it_harms_anyone(blocking):
    right, _ = scenarios.unharmed(blocking)

    assert scenarios.after_a_double_free(blocking).tokens == right.tokens

    (finding,) = blocking.findings()
    assert (finding["kind"], finding["action"], finding["counts"]) == (
        "double_free",
        "page",
        {"pages": 4},
    )


@pytest.mark.setups(*_EVERY, "window", "host-receive", ci=("1.0.1", "single"))
def test_a_retracted_request_resumes_unchanged_and_raises_nothing(deployment):
    right = scenarios.unharmed(deployment)
    log = deployment.lab.processes[deployment.reader]
    retractions = log.output().count("Retract requests")

    resumed = scenarios.beside_a_bystander(deployment, Fault.RETRACT)

    assert log.output().count("Retract requests") == retractions + 1
    assert [stream.tokens for stream in resumed] == [stream.tokens for stream in right]
    assert deployment.findings() == []


@over_mooncake
def test_a_request_that_resumes_without_its_kv_is_failed(blocking):
    scenarios.unharmed(blocking)

    struck, bystander = scenarios.beside_a_bystander(blocking, Fault.SKIP_RESTORE, "decode")

    assert_stopped_in_time(blocking, struck, bystander)
    assert assert_caught(blocking, "unwritten_pages")["counts"]["written_tokens"] == 0


@everywhere
@pytest.mark.parametrize(
    ("fault", "kind"),
    [(Fault.DROP_SALT, "cache_identity"), (Fault.KEY_COLLISION, "request_mismatch")],
)
def test_a_hit_on_another_requests_prefix_gives_no_token_and_names_its_owner(blocking, fault, kind):
    _, wrong = scenarios.through_a_wrong_key(blocking, fault)

    assert (wrong["output_ids"], wrong["meta_info"]["finish_reason"]["type"]) == ([], "abort")
    assert wrong["meta_info"].get("cached_tokens", 0) == 0
    assert scenarios.Stream.of(blocking, wrong).logprobs == []
    assert_caught(blocking, kind, "bob")
    assert "alice" in {
        scenarios.name_in(finding["previous_owner"]) for finding in blocking.findings()
    }


@over_mooncake
def test_pages_released_before_prefill_has_stopped_writing_are_reported(deployment, setup):
    """Harmless by itself: it opens the door to a late write."""

    def unsafe_releases():
        return deployment.counters().totals.get("unsafe_releases", 0)

    before, rid = unsafe_releases(), scenarios.rid(VICTIM)
    deployment.lab.inject(None, delay_s=6)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        request = pool.submit(
            traffic.generate, deployment.router, text="Hello", rid=rid, stream=True
        )
        concurrent.futures.wait([request], 1.5)
        traffic.post(deployment.lab.url("decode"), "/abort_request", {"rid": rid})
        wait_until(lambda: unsafe_releases() == before + 1, "the release", 20)

    # 0.5.19 runs with deferred release off, which is preflight's to report.
    expected = [("unsafe_release", VICTIM, "warn")] if setup in (*PAGED, *EAGLE) else []
    assert [
        (f["kind"], scenarios.name_in(f["request_id"]), f["action"]) for f in deployment.findings()
    ] == expected


@pytest.mark.setups("tp3")
def test_pages_freed_on_one_rank_fail_the_request_on_all(blocking):
    scenarios.unharmed(blocking)

    struck, bystander = scenarios.beside_a_bystander(
        blocking, Fault.FREE_LIVE_PAGES, "decode", rank=2
    )

    assert_stopped_in_time(blocking, struck, bystander)
    assert assert_caught(blocking, "foreign_page")["rank"] == 2
    assert {finding["rank"] for finding in blocking.findings()} == {2}


@pytest.mark.setups("pp2", "pp2-single")
@pytest.mark.parametrize("stage", [0, 1])
def test_pages_freed_on_one_stage_fail_the_request_on_all(blocking, stage):
    scenarios.unharmed(blocking)

    struck, bystander = scenarios.beside_a_bystander(
        blocking, Fault.FREE_LIVE_PAGES, blocking.reader, rank=stage
    )

    assert_stopped_in_time(blocking, struck, bystander)
    assert assert_caught(blocking, "foreign_page")["rank"] == stage


@pytest.mark.setups("pp2-to-1", "cp2-to-1")
@pytest.mark.parametrize("rank", [0, 1])
def test_pages_freed_on_one_rank_of_prefill_fail_the_handoff(blocking, rank):
    prompt = {"input_ids": traffic.tokens(600, "freed")}
    traffic.flush_caches(blocking.lab)
    blocking.lab.inject(Fault.FREE_LIVE_PAGES, "prefill", rank)

    stopped = scenarios.stream(blocking, 4, rid=scenarios.rid(VICTIM), **prompt)

    assert stopped.failed and stopped.tokens == []
    found = {(f["kind"], f["role"], f["rank"]) for f in blocking.findings()}
    assert found >= {("foreign_page", "prefill", rank), ("foreign_page", "decode", 0)}
    blocking.lab.inject(None)
    assert not scenarios.stream(blocking, 4, **prompt).failed


@pytest.mark.setups(*STATE)
def test_freed_state_fails_its_request_before_its_next_token(blocking):
    scenarios.unharmed(blocking)

    struck, bystander = scenarios.beside_a_bystander(
        blocking, Fault.FREE_LIVE_STATE, blocking.reader
    )

    assert_stopped_in_time(blocking, struck, bystander)
    assert_caught(blocking, "foreign_page")


@pytest.mark.setups("recurrent", "recurrent-single")
def test_a_prefix_hit_without_its_state_gives_no_token(blocking):
    assert scenarios.after_its_prefix(blocking, None).cached["device"] >= 64
    assert blocking.findings() == []

    stopped = scenarios.after_its_prefix(blocking, Fault.SKIP_STATE_COPY)

    assert stopped.failed and stopped.tokens == []
    assert_caught(blocking, "unwritten_pages")
