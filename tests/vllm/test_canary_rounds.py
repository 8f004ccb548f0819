"""The agent's own rounds of the canary, on a model that can answer them."""

import signal
import subprocess

from kvwatch.lab.agents import LabAgent
from kvwatch.lab.cluster import MODEL
from kvwatch.lab.faults import Fault
from kvwatch.lab.models import Model
from kvwatch.lab.process import wait_until
from tests.engine.test_lab import KVWATCH, as_in_a_terminal, processes_in

_CLEAN_ROUND = f'kvwatch_canary_rounds_total{{model="{MODEL}",verdict="clean"}} 1.0'


def test_a_pair_from_lab_up_gets_a_clean_round_and_ends_on_ctrl_c(request, tmp_path):
    folder, version = tmp_path / "lab", request.config.getoption("vllm")
    command = [*KVWATCH, "lab", "up", f"--vllm={version}", "--context-length=1024"]

    with subprocess.Popen(
        [*command, "--folder", folder], stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal
    ) as lab:
        try:
            assert any(b"Ctrl-C" in line for line in lab.stdout)
            with LabAgent(folder / "kvwatch-node") as agent:
                wait_until(lambda: _CLEAN_ROUND in agent.get("/metrics").text, "a round", 600)

                (model,) = agent.status()["models"]
                assert (model["protection"]["watch"], agent.findings()) == ("watched", [])
            lab.send_signal(signal.SIGINT)
            assert lab.wait(30) == 130
        finally:
            lab.kill()

    wait_until(lambda: not processes_in(folder), "the lab's processes to end", 10)


def test_without_hooks_a_round_finds_a_dropped_salt_and_disables_the_model(open_lab, tmp_path):
    with open_lab(model=Model.SMOL, single_node=True, hooks=False) as lab:
        lab.inject(Fault.DROP_SALT, victims="")
        with LabAgent(tmp_path / "shared", f"--engine={lab.url()}") as agent:
            wait_until(lambda: agent.get(f"/readyz/{MODEL}").status_code == 503, "the latch", 600)

            latching = [f["kind"] for f in agent.findings() if f["action"] == "disable"]
            assert latching == ["cache_identity"]
