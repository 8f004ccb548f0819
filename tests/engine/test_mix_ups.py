"""Leaks in which every page has its right owner: their harm without hooks, and their end."""

import pytest

from kvwatch.lab.faults import VICTIM, Fault
from tests.engine import mix_ups, scenarios, traffic
from tests.engine.setups import OLD_SINGLE, SINGLE, VERSIONS
from tests.engine.test_ledger import assert_caught, assert_stopped_in_time

bare = pytest.mark.hooks(prefill=False, decode=False)
_OF_A_STEP = {
    Fault.STALE_TOKEN: "request_mismatch",
    Fault.WRONG_POSITION: "request_mismatch",
    Fault.WRONG_SAMPLE: "request_mismatch",
    Fault.WRONG_POOL_INDEX: "foreign_page",
    Fault.WRONG_TABLE_ENTRY: "foreign_page",
}
_WITH_DRAFTS = [Fault.STALE_TOKEN, Fault.WRONG_POOL_INDEX, Fault.WRONG_TABLE_ENTRY]
# How a customer meets each, and what is found.
_OF_A_HANDOFF = {
    Fault.STALE_PROMPT: (mix_ups.in_its_prompt, "request_mismatch"),
    Fault.WRONG_FIRST_TOKEN: (mix_ups.in_its_prompt, "request_mismatch"),
    Fault.WRONG_SOURCE: (mix_ups.after_a_cached_prompt, "foreign_page"),
    Fault.EARLY_RELEASE: (mix_ups.before_another_prompt, "foreign_page"),
}
on_pairs = pytest.mark.setups(*VERSIONS, ci=("1.0.1",))
on_the_old_server = pytest.mark.setups(*OLD_SINGLE, ci=OLD_SINGLE)


@bare
@on_pairs
@pytest.mark.parametrize("fault", [*_OF_A_STEP, Fault.WRONG_SLOT, Fault.LATE_TOKEN])
def test_harm_of_a_wrong_step(deployment, fault):
    right, _ = scenarios.unharmed(deployment)

    assert mix_ups.in_a_step(deployment, fault).differs_from(right)


@bare
@on_pairs
@pytest.mark.parametrize("fault", _OF_A_HANDOFF)
def test_harm_of_a_wrong_handoff(deployment, fault):
    meet, _ = _OF_A_HANDOFF[fault]

    assert meet(deployment, fault).differs_from(meet(deployment, None))


@bare
@on_the_old_server
@pytest.mark.parametrize("meet", [mix_ups.after_embedding_overrides, mix_ups.with_a_used_id])
def test_harm_of_ordinary_requests(deployment, meet):
    assert meet(deployment, True).differs_from(meet(deployment, False))


@bare
@on_the_old_server
def test_harm_of_new_weights_is_a_hit_on_the_old_ones_kv(deployment):
    assert min(mix_ups.after_new_weights(deployment)) >= 48


@pytest.mark.setups(*VERSIONS, *SINGLE, ci=("1.0.1",))
@pytest.mark.parametrize("fault", _OF_A_STEP)
def test_a_wrong_input_fails_its_request_alone_before_its_token(blocking, fault):
    scenarios.unharmed(blocking)

    struck, bystander = scenarios.beside_a_bystander(blocking, fault, blocking.reader)

    assert_stopped_in_time(blocking, struck, bystander)
    assert_caught(blocking, _OF_A_STEP[fault])


@pytest.mark.setups("eagle-on-decode", "ngram", ci=("eagle-on-decode",))
@pytest.mark.parametrize("fault", _WITH_DRAFTS)
def test_a_wrong_input_is_stopped_with_drafts(blocking, fault):
    right, _ = scenarios.unharmed(blocking)

    struck = mix_ups.in_a_step(blocking, fault)

    assert struck.failed and not struck.differs_from(right)
    assert_caught(blocking, _OF_A_STEP[fault])


@pytest.mark.setups("dp2", "pp2", "pp2-single", "tp3")
def test_a_wrong_input_is_stopped_on_several_ranks(blocking):
    right, _ = scenarios.unharmed(blocking)

    struck = mix_ups.in_a_step(blocking, Fault.STALE_TOKEN)

    assert struck.failed and not struck.differs_from(right)
    assert {finding["kind"] for finding in blocking.findings()} == {"request_mismatch"}


@on_pairs
def test_a_wrong_input_slot_fails_the_request_that_it_writes_to_as_well(blocking):
    rights = scenarios.unharmed(blocking)

    both = scenarios.beside_a_bystander(blocking, Fault.WRONG_SLOT, "decode")

    for stream, right in zip(both, rights, strict=True):
        assert stream.failed and not stream.differs_from(right)
    assert {f["kind"] for f in blocking.findings()} == {"foreign_page", "late_write"}


@on_pairs
def test_a_wrong_input_row_behind_the_runner_is_stopped_too(blocking):
    right = mix_ups.as_decode_takes_it(blocking, None)

    struck = mix_ups.as_decode_takes_it(blocking, Fault.WRONG_ROW)

    assert struck.failed and struck.tokens in ([], right.tokens[:1])
    assert "foreign_page" in {f["kind"] for f in blocking.findings()}


@pytest.mark.setups(*SINGLE)
def test_a_wrong_input_prompt_enters_no_cache(blocking):
    right = mix_ups.in_its_prompt(blocking, None)

    struck = mix_ups.in_its_prompt(blocking, Fault.STALE_PROMPT)

    assert struck.failed and struck.tokens == []
    assert not scenarios.victim(blocking, "again", 24).differs_from(right)
    assert_caught(blocking, "request_mismatch")


@on_pairs
@pytest.mark.parametrize("fault", _OF_A_HANDOFF)
def test_a_mixed_up_handoff_gives_no_token(blocking, fault):
    meet, kind = _OF_A_HANDOFF[fault]
    right = meet(blocking, None)

    struck = meet(blocking, fault)

    assert struck.failed and struck.tokens == []
    assert not scenarios.victim(blocking, "again", 24).differs_from(right)
    assert_caught(blocking, kind)


@on_pairs
def test_a_mixed_up_first_token_is_put_right_as_decode_takes_it(blocking):
    right = mix_ups.as_decode_takes_it(blocking, None)

    struck = mix_ups.as_decode_takes_it(blocking, Fault.WRONG_ROW_READ)

    assert struck.failed and struck.tokens in ([], right.tokens[:1])
    assert_caught(blocking, "request_mismatch")


@pytest.mark.setups("1.0.1")
def test_a_late_write_of_one_token_is_found_at_each_place_of_a_page(blocking):
    for place in range(16, 32):
        mix_ups.with_one_token_overwritten(blocking, Fault.LATE_TOKEN, place)

    found = {(f["kind"], f["request_id"].rpartition("-")[0]) for f in blocking.findings()}
    assert found == {("late_write", f"{VICTIM}-at{place}") for place in range(16, 32)}


@pytest.mark.setups("0.5.19")
def test_a_late_write_in_the_real_abort_race_lets_no_wrong_token_out(blocking):
    blocking.extend({"prefill2": 1024})
    right = mix_ups.in_the_abort_race(blocking, False, tokens=900)

    struck = mix_ups.in_the_abort_race(blocking, True, tokens=900)

    assert struck.failed and not struck.differs_from(right)
    (finding,) = (f for f in blocking.findings() if f["kind"] == "late_write")
    assert scenarios.name_in(finding["previous_owner"]) == "aborted"


@pytest.mark.setups(*OLD_SINGLE, *SINGLE, ci=OLD_SINGLE)
@pytest.mark.parametrize("meet", [mix_ups.after_embedding_overrides, mix_ups.with_a_used_id])
def test_a_healthy_answer_follows_what_any_caller_can_send(deployment, meet):
    right = meet(deployment, False)

    answer = meet(deployment, True)

    assert answer.tokens == right.tokens and not answer.differs_from(right)
    assert deployment.findings() == []


@pytest.mark.setups(*OLD_SINGLE, *SINGLE, ci=OLD_SINGLE)
def test_a_healthy_cache_starts_afresh_with_new_weights(deployment):
    first, second = mix_ups.after_new_weights(deployment)

    assert first == 0 and second >= 48
    assert deployment.findings() == []


@pytest.mark.setups("1.0.1")
def test_a_healthy_request_with_a_used_id_keeps_it_and_can_be_aborted(deployment):
    rid = scenarios.rid("twice")
    answers = [traffic.generate(deployment.router, text="Hello", rid=rid).json() for _ in range(2)]

    def abort():
        traffic.post(deployment.lab.url("decode"), "/abort_request", {"rid": rid})

    aborted = scenarios.stream(deployment, 1900, abort, text="Hello", rid=rid)

    assert [answer["meta_info"]["id"] for answer in answers] == [rid, rid]
    assert aborted.ending["type"] == "abort" and len(aborted.tokens) < 1900
    assert deployment.findings() == []
