"""What the engine does by itself, and what the canary finds from outside."""

import pytest

from kvwatch.lab.agents import LabAgent
from kvwatch.lab.cluster import MODEL
from kvwatch.lab.faults import Fault
from kvwatch.lab.process import wait_until
from tests.engine import traffic
from tests.engine.setups import PAGED

pytestmark = pytest.mark.hooks(prefill=False, decode=False)


@pytest.mark.setups("0.5.19")
@pytest.mark.whole_model
def test_the_canary_alone_finds_the_leak_and_the_agent_disables_the_model(deployment, tmp_path):
    options = ("--router", deployment.router)
    with LabAgent(tmp_path / "shared", *options, python=deployment.agent_python) as agent:
        wait_until(lambda: "canary" in repr(agent.findings()), "a canary finding", 300)

        assert {(f["kind"], f["action"]) for f in agent.findings()} == {
            ("unwritten_pages", "disable"),
            ("unsafe_config", "page"),
        }
        status = agent.status()
        assert [(m["name"], m["state"]) for m in status["models"]] == [(MODEL, "disabled")]
        assert {(e["role"], e["pool_tokens"], e["state"]) for e in status["engines"]} == {
            ("prefill", 768, "no_report"),
            ("decode", 2560, "no_report"),
        }
        assert agent.get(f"/readyz/{MODEL}").status_code == 503
        assert f'kvwatch_model_disabled{{model="{MODEL}"}} 1.0' in agent.get("/metrics").text
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"secret code" not in stored


@pytest.mark.setups("0.5.19", ci=())
def test_probe_exits_1_on_the_leak(deployment):
    status, result = deployment.kvwatch("probe", deployment.router, "--no-direct")

    assert (status, result["verdict"]) == (1, "leak")
    assert result["probes"][-1]["signal"] in ("echo", "influence")


@pytest.mark.setups("1.0.1")
def test_probe_exits_0_on_a_healthy_deployment(deployment):
    status, result = deployment.kvwatch("probe", deployment.router, "--short", "--no-direct")

    assert (status, result["verdict"]) == (0, "clean"), result
    assert result["probes"][0]["outcome"].startswith("refused")


@pytest.mark.setups(*PAGED)
@pytest.mark.parametrize("fault", [Fault.SKIP_PAGES, Fault.LOSE_PAGES, Fault.WRONG_BYTES])
def test_each_injected_fault_is_served_with_a_wrong_answer(deployment, fault):
    expected = deployment.baseline["257 tokens"][0]
    traffic.flush_caches(deployment.lab)
    traffic.greedy_output(deployment.router, "chunked")  # leaves other data in the pages
    traffic.flush_caches(deployment.lab)
    deployment.lab.inject(fault)

    assert traffic.greedy_output(deployment.router, "257 tokens")[0] != expected
