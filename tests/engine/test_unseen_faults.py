"""What the agent and `kvwatch check` say of real engines' protection."""

import pytest

from kvwatch.lab.cluster import MODEL
from kvwatch.lab.process import wait_until
from tests.engine import traffic


@pytest.mark.setups("0.5.19")
@pytest.mark.hooks(prefill=False)
def test_checks_that_verify_nothing_leave_faults_unseen_until_they_recover(deployment):
    def serve_until(watch):
        def has_it():
            traffic.generate(deployment.router, input_ids=[[9]] * 8).raise_for_status()
            return deployment.decode.status()["models"][0]["protection"]["watch"] == watch

        wait_until(has_it, f"the model to be {watch}", 120)
        _, checked = deployment.kvwatch("check", f"--decode={deployment.lab.url('decode')}")
        protection = deployment.decode.status()["models"][0]["protection"]
        assert checked["protection"] == {MODEL: protection}
        return [fault["level"] for fault in protection["faults"]]

    assert serve_until("partly_watched") == ["unseen"] * 2 + ["stopped"] * 4
    assert deployment.ranks()[0]["coverage"]["checksum"] == "peer_without_hooks"

    deployment.restart("prefill")

    assert serve_until("watched") == ["stopped"] * 6
