import pytest

from kvwatch.agent.model.policy import Policy, Response
from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from tests.unit.samples import MODEL, finding


def test_the_default_action_of_every_kind():
    actions = {}
    for kind in Kind:
        action = Policy().decide(finding(kind), Mode.ENFORCE, {}).action
        actions.setdefault(action.value, []).append(kind.value)

    assert {action: " ".join(kinds) for action, kinds in actions.items()} == {
        "disable": "unwritten_pages foreign_page late_write request_mismatch cache_identity"
        " canary_leak",
        "page": "checksum_mismatch double_free canary_anomaly unsafe_config blind media_collision",
        "warn": "unsafe_release mispaired_request",
    }


@pytest.mark.parametrize(
    ("mode", "blocked", "action"),
    [
        (Mode.OBSERVE, False, Response.PAGE),
        (Mode.BLOCK, True, Response.PAGE),
        (Mode.BLOCK, False, Response.DISABLE),
        (Mode.ENFORCE, True, Response.DISABLE),
    ],
)
def test_the_mode_limits_the_action_and_the_rest_is_recorded(mode, blocked, action):
    decision = Policy().decide(finding(blocked=blocked), mode, {})

    assert (decision.action, decision.action_if_enforced) == (action, Response.DISABLE)


def test_an_action_can_be_configured():
    chosen = {Kind.UNWRITTEN_PAGES: Response.WARN}

    assert Policy().decide(finding(), Mode.ENFORCE, chosen).action is Response.WARN


def corrupt(policy, key, at=0, rank=0):
    found = finding(Kind.CHECKSUM_MISMATCH, prompt_key=key, time=at, rank=rank)
    return policy.decide(found, Mode.ENFORCE, {}).action


@pytest.mark.parametrize(
    ("arrivals", "action"),
    [
        ([("a", 0), ("b", 300), ("c", 600)], Response.REMOVE_NODE),
        ([("a", 0), ("b", 300), ("c", 601)], Response.PAGE),
        ([("a", 0)] * 5 + [("b", 1)] * 5, Response.PAGE),
        ([("a", 0, 0), ("b", 0, 1), ("c", 0, 2)], Response.PAGE),
        ([("a", 9000), ("b", 9001), ("c", 0)], Response.PAGE),
    ],
    ids=[
        "three prompts",
        "too far apart",
        "retries",
        "one prompt on three ranks",
        "a clock set back",
    ],
)
def test_a_node_is_taken_out_after_three_corrupt_requests_in_ten_minutes(arrivals, action):
    policy = Policy()

    assert [corrupt(policy, *arrival) for arrival in arrivals][-1] is action


def test_an_enabled_model_starts_with_a_clean_record():
    policy = Policy()
    corrupt(policy, "a")
    corrupt(policy, "b")

    policy.forget(MODEL)

    assert corrupt(policy, "c") is Response.PAGE
