"""One role has the last release's hooks. It needs that commit in the checkout's history."""

import dataclasses
import time

import pytest

from kvwatch.lab import customers
from kvwatch.lab.agents import LabAgent
from kvwatch.lab.models import Model
from kvwatch.lab.process import run
from tests.engine import traffic
from tests.engine.installs import CHECKOUT
from tests.engine.setups import SETUPS
from tests.engine.steering import SteeredLab

RELEASED = "4fe1527"


@pytest.mark.setups("0.5.19", ci=())
@pytest.mark.parametrize("older", ["prefill", "decode"])
def test_mixed_hooks_raise_nothing_and_keep_the_length_check(setup, older, installs, tmp_path):
    released = tmp_path / "released"
    run("git", "clone", "--quiet", "--no-checkout", CHECKOUT, released)
    run("git", "-C", released, "checkout", "--quiet", RELEASED)
    spec = dataclasses.replace(SETUPS[setup], model=Model.SHALLOW, folder_per_role=False)
    with SteeredLab(spec, print, tmp_path / "lab", hooks_source=installs.wheel) as lab:
        lab.restart_with_hooks(older, released)
        with LabAgent(lab.kvwatch_dir(), "--no-canary") as agent:

            def kinds():
                time.sleep(2)
                return [f["kind"] for f in agent.findings() if f["kind"] != "unsafe_config"]

            traffic.greedy_outputs(lab)
            traffic.concurrent_mix(lab, seed=1)
            assert kinds() == []
            (decode,) = (e for e in agent.status()["engines"] if e["role"] == "decode")
            checks = decode["counters"]["checks"]
            assert checks["length"]["verified"] >= len(traffic.GREEDY)
            why = "peer_with_older_hooks" if older == "prefill" else "layout_differs"
            assert set(checks["checksum"]) - {"aborted"} == {why}

            # The router tries again, by when the model may be disabled.
            assert customers.complete(lab.url(), customers.LONG_PROMPT).status in (500, 503)
            assert set(kinds()) == {"unwritten_pages"}
