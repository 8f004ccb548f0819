import pytest

from tests.engine import traffic


@pytest.mark.setups("0.5.19")
@pytest.mark.hooks(prefill=False)
def test_a_prefill_node_without_hooks_is_served_and_counted_as_unverified(deployment):
    text, _ = traffic.greedy_output(deployment.router, "short")

    assert text == deployment.baseline["short"][0]
    assert deployment.handoffs() == {"unverified": 1}
    assert deployment.findings() == []
    assert deployment.ranks()[0]["counters"]["checks"]["length"] == {"peer_without_hooks": 1}


@pytest.mark.setups("0.5.23")
@pytest.mark.hooks(decode=False)
def test_a_decode_node_without_hooks_ignores_the_stamp(deployment):
    text, _ = traffic.greedy_output(deployment.router, "short")

    assert text == deployment.baseline["short"][0]
    assert deployment.findings() == []
