"""What each scenario does to an engine that has no hooks."""

import pytest

from kvwatch.lab.faults import Fault
from tests.engine import scenarios
from tests.engine.scenarios import Stream
from tests.engine.setups import EAGLE, IN_PARTS, SPECULATIVE, VERSIONS

pytestmark = [
    pytest.mark.hooks(prefill=False, decode=False),
    pytest.mark.setups(*VERSIONS, *EAGLE, ci=("1.0.1",)),
]


def test_with_no_fault_a_victim_gets_the_same_answer_in_any_company(deployment):
    right, _ = scenarios.unharmed(deployment)

    assert not scenarios.victim(deployment).differs_from(right)


def assert_harms_a_victim(deployment, fault, role):
    right, _ = scenarios.unharmed(deployment)

    wrong, _ = scenarios.beside_a_bystander(deployment, fault, role)

    assert wrong.ending["type"] == "length"
    assert wrong.differs_from(right)


@pytest.mark.setups(
    *VERSIONS, *SPECULATIVE, "pp2", "pp2-single", "dp2", ci=("1.0.1", "eagle-on-decode")
)
def test_a_victim_whose_pages_are_freed_is_served_a_wrong_answer(deployment):
    assert_harms_a_victim(deployment, Fault.FREE_LIVE_PAGES, deployment.reader)


@pytest.mark.parametrize(
    ("fault", "role"), [(Fault.LATE_WRITE, "prefill"), (Fault.SKIP_RESTORE, "decode")]
)
def test_a_victim_is_served_a_wrong_answer(deployment, fault, role):
    assert_harms_a_victim(deployment, fault, role)


def test_after_a_double_free_the_next_request_is_served_a_wrong_answer(deployment):
    right, _ = scenarios.unharmed(deployment)

    assert scenarios.after_a_double_free(deployment).differs_from(right)


def test_a_dropped_salt_tells_one_tenant_what_another_has_sent(deployment):
    right, wrong = scenarios.through_a_wrong_key(deployment, Fault.DROP_SALT)

    assert right["meta_info"]["cached_tokens"] == 0
    assert wrong["meta_info"]["cached_tokens"] >= 64


def test_a_key_collision_answers_from_another_prompt(deployment):
    right, wrong = scenarios.through_a_wrong_key(deployment, Fault.KEY_COLLISION)

    assert wrong["meta_info"]["cached_tokens"] >= 64
    assert Stream.of(deployment, wrong).differs_from(Stream.of(deployment, right))


@pytest.mark.setups("0.5.19")
def test_a_fake_transfer_reads_what_earlier_requests_left(deployment):
    one, other = scenarios.fake_transfers_after_two_prompts(deployment)

    assert one.differs_from(other)


@pytest.mark.setups("window", "recurrent")
def test_a_victim_whose_state_is_freed_is_served_a_wrong_answer(deployment):
    right = scenarios.before_a_newcomer(deployment, None)

    assert scenarios.before_a_newcomer(deployment, Fault.FREE_LIVE_STATE).differs_from(right)


@pytest.mark.setups("recurrent", "recurrent-single")
def test_a_prefix_hit_without_its_state_is_served_a_wrong_answer(deployment):
    right = scenarios.after_its_prefix(deployment, None)

    assert scenarios.after_its_prefix(deployment, Fault.SKIP_STATE_COPY).differs_from(right)


@pytest.mark.setups(*IN_PARTS, "unknown")
def test_wrong_bytes_from_one_sender_give_a_wrong_answer(deployment):
    right = scenarios.with_a_bad_transfer(deployment, None)

    assert scenarios.with_a_bad_transfer(deployment, Fault.WRONG_BYTES).differs_from(right)


@pytest.mark.setups("dsa", "window")
def test_wrong_bytes_in_its_index_or_window_give_a_wrong_answer(deployment):
    right = scenarios.with_a_bad_transfer(deployment, None)

    assert scenarios.with_a_bad_transfer(deployment, Fault.WRONG_STATE).differs_from(right)
