"""The manual's way from one back end to the other, for pods that keep no volume."""

import pytest

from tests.services.etcd import Cluster
from tests.services.nodes import Node, eventually, start_all
from tests.services.test_fleet import everywhere, settled


@pytest.mark.parametrize("target", ["kubernetes", "etcd"])
def test_a_carrier_takes_every_latch_across_and_brings_no_cleared_one_back(
    server, stack, tmp_path, target
):
    etcd = stack.enter_context(Cluster(tmp_path / "etcd", size=1))
    old, new = (etcd, server) if target == "kubernetes" else (server, etcd)

    def pod(name, store):
        node = Node(tmp_path, name, deployment=f"to-{target}", fleet=store.settings())
        start_all(stack, node)
        eventually(node.is_connected, f"{name} to join")
        return node

    def carry():
        for store in (old, new):
            carrier = pod("carrier", store)
            settled([carrier], "early")
            eventually(
                lambda c=carrier: "kvwatch_fleet_unpublished_models 0.0" in c.get("/metrics").text,
                "it to have written everything",
            )
            carrier.process.terminate()

    before = pod("before", old)
    for model in ("early", "mended"):
        before.disable(model).raise_for_status()
    before.post("/v1/mode", mode="block").raise_for_status()
    settled([before], "early")
    settled([before], "mended")

    carry()
    after = pod("after", new)
    assert (after.latches(), after.status()["mode"]) == ({"early", "mended"}, "block")

    # Both fleets run for the length of the rollout.
    after.enable("mended").raise_for_status()
    before.disable("late").raise_for_status()
    before.process.terminate()
    carry()

    everywhere([after], "late", refused=True)
    assert after.latches() == {"early", "late"}
