"""KV that comes back from the host or from storage."""

import pytest

from kvwatch.lab.faults import VICTIM, Fault
from tests.engine import scenarios, tier_scenarios, traffic
from tests.engine.setups import HOST, STORAGE

without_hooks = pytest.mark.hooks(prefill=False, decode=False)
on_the_host = pytest.mark.setups(*HOST, "file", ci=("file",))
in_storage = pytest.mark.setups(*STORAGE, ci=("file",))
each_fault = pytest.mark.parametrize(
    "fault", [Fault.SKIP_LOAD, Fault.WRONG_HOST_PAGE, Fault.FREED_IN_COPY]
)


def said(deployment):
    return {
        (f["kind"], scenarios.name_in(f["request_id"]), f["blocked"]) for f in deployment.findings()
    }


def verified(deployment, check):
    return deployment.counters(deployment.lab.roles[0]).checks.get(check, {}).get("verified", 0)


@without_hooks
@on_the_host
@each_fault
def test_harm_of_a_bad_load(deployment, fault):
    right = tier_scenarios.right_answer(deployment)

    wrong = tier_scenarios.from_the_host(deployment, fault)

    assert wrong.ending["type"] == "length" and wrong.differs_from(right)


@without_hooks
@in_storage
def test_harm_of_a_wrong_entry(deployment):
    right = tier_scenarios.right_answer(deployment)

    assert tier_scenarios.from_storage(deployment, Fault.WRONG_ENTRY).differs_from(right)


@without_hooks
@pytest.mark.setups("offload")
def test_harm_of_a_late_offload(deployment):
    right = tier_scenarios.after_an_offload(deployment, None)

    assert tier_scenarios.after_an_offload(deployment, Fault.FREED_IN_COPY).differs_from(right)


@without_hooks
@pytest.mark.setups("host-receive")
def test_harm_of_a_handoff_that_never_leaves_the_host(deployment):
    right = tier_scenarios.right_answer(deployment)

    assert tier_scenarios.received_on_the_host(deployment, Fault.SKIP_LOAD).differs_from(right)


@on_the_host
def test_a_healthy_hit_on_the_host_is_verified(deployment):
    right, before = tier_scenarios.right_answer(deployment), verified(deployment, "host_seals")

    answer = tier_scenarios.from_the_host(deployment)

    assert (answer.tokens, answer.cached["host"]) == (right.tokens, 304)
    assert (said(deployment), verified(deployment, "host_seals")) == (set(), before + 1)


@in_storage
def test_a_healthy_hit_in_storage_is_verified(deployment):
    right, before = tier_scenarios.right_answer(deployment), verified(deployment, "storage_seals")

    answer = tier_scenarios.from_storage(deployment)

    assert (answer.tokens, answer.cached["storage"]) == (right.tokens, 304)
    assert said(deployment) == set() and verified(deployment, "storage_seals") > before


@on_the_host
@each_fault
def test_a_bad_load_gives_no_token_and_its_pages_are_dropped(blocking, fault):
    right = tier_scenarios.right_answer(blocking)

    for role in blocking.lab.roles:
        stopped = tier_scenarios.from_the_host(blocking, fault, role)

        assert stopped.failed and stopped.tokens == []
        again = tier_scenarios.ask(blocking, "again")
        assert again.tokens == right.tokens and not again.differs_from(right)
    assert said(blocking) == {("unwritten_pages", VICTIM, True)}


@in_storage
def test_a_wrong_entry_is_taken_for_a_miss_and_dropped(deployment):
    right = tier_scenarios.right_answer(deployment)

    answer = tier_scenarios.from_storage(deployment, Fault.WRONG_ENTRY, deployment.lab.roles[0])

    assert answer.tokens == right.tokens and not answer.differs_from(right)
    assert said(deployment) == {("checksum_mismatch", VICTIM, True)}
    assert not deployment.is_disabled()


@pytest.mark.setups("file", ci=("file",))
def test_a_wrong_entry_on_decode_fails_the_request_that_was_promised_it(deployment):
    stopped = tier_scenarios.from_storage(deployment, Fault.WRONG_ENTRY, "decode")

    assert stopped.failed and stopped.tokens == []
    assert said(deployment) == {("checksum_mismatch", VICTIM, True)}


@pytest.mark.setups("file", "mooncake-store")
def test_a_salt_that_storage_keys_leave_out_is_still_seen(blocking):
    _, wrong = scenarios.through_a_wrong_key(
        blocking, Fault.DROP_SALT, lambda: traffic.flush_caches(blocking.lab, storage=False)
    )

    assert wrong["output_ids"] == []
    assert said(blocking) == {("cache_identity", "bob", True)}


@pytest.mark.setups("offload")
def test_what_decode_has_offloaded_is_checked_when_prefill_loads_it(blocking):
    right = tier_scenarios.after_an_offload(blocking, None)
    assert right.cached["storage"] == 368 and said(blocking) == set()

    stopped = tier_scenarios.after_an_offload(blocking, Fault.FREED_IN_COPY)

    assert stopped.failed and said(blocking) == {("unwritten_pages", VICTIM, True)}
    traffic.flush_caches(blocking.lab, storage=False)
    history = tier_scenarios.PROMPT + tier_scenarios.ask(blocking, "first", tokens=60).tokens
    assert not tier_scenarios.ask(blocking, "again", history).differs_from(right)


@pytest.mark.setups("host-receive")
def test_a_handoff_that_never_leaves_the_host_gives_no_wrong_token(blocking):
    right = tier_scenarios.right_answer(blocking)

    stopped = tier_scenarios.received_on_the_host(blocking, Fault.SKIP_LOAD)

    assert stopped.failed and not stopped.differs_from(right)
    assert said(blocking) == {("unwritten_pages", VICTIM, True)}
