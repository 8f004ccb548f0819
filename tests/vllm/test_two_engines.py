"""One agent, an SGLang server and a vLLM pair, each with a model of its own."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest

from kvwatch.lab.agents import LabAgent
from kvwatch.lab.cluster import MODEL, Lab, LabSpec
from kvwatch.lab.faults import Fault
from kvwatch.lab.models import Model
from kvwatch.lab.process import LabError, wait_until
from kvwatch.lab.vllm.cluster import VllmLab, VllmSpec
from tests.engine import traffic
from tests.vllm import scenarios
from tests.vllm.clients import ask, fresh, prompt

OTHER = "on-sglang"
_SGLANG = LabSpec(
    sglang="1.0.1",
    model=Model.TINY_QWEN,
    single_node=True,
    context_length=512,
    page_size=16,
    saves_cpu=True,
    engine_args=(f"--served-model-name={OTHER}",),
)


@dataclass
class Site:
    sglang: Lab
    vllm: VllmLab
    agent: LabAgent

    def states(self):
        return {model["name"]: model["state"] for model in self.agent.status()["models"]}

    def wait_for(self, **disabled):
        """By the kind of engine."""

        def obeyed():
            engines = self.agent.status()["engines"]
            return {(e["kind"], e.get("disabled")) for e in engines} == set(disabled.items())

        wait_until(obeyed, f"the engines to report {disabled}", 30)

    def generate(self, tokens, **fields):
        return traffic.generate(self.sglang.url(), input_ids=tokens, **fields)

    def enable(self, model):
        return json.loads(self.agent.command("enable", model, "--reason", "mended", "--json"))

    def kinds_found(self):
        return {(finding["model"], finding["kind"]) for finding in self.agent.findings()}


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    shared = tmp_path_factory.mktemp("site") / "kvwatch"
    env = {"KVWATCH_DIR": str(shared)}
    spec = VllmSpec(
        vllm=request.config.getoption("vllm"),
        model=Model.TINY_QWEN,
        context_length=512,
        saves_cpu=True,
        engine_env=env,
    )
    sglang_spec = replace(_SGLANG, engine_env=env)
    sglang = Lab(sglang_spec, print, tmp_path_factory.mktemp("sglang"))
    vllm = VllmLab(spec, print, tmp_path_factory.mktemp("vllm"))
    urls = [sglang.url(), *map(vllm.url, vllm.roles)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        for started in [threads.submit(stack.enter_context, lab) for lab in (sglang, vllm)]:
            started.result()
        options = ("--no-canary", *(f"--engine={url}" for url in urls))
        site = Site(sglang, vllm, stack.enter_context(LabAgent(shared, *options)))
        site.wait_for(sglang=False, vllm=False)
        yield site


def _run(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "kvwatch", *arguments, "--json"], capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_both_models_are_watched_with_no_finding(site):
    assert ask(site.vllm.url(), prompt()).status == site.generate(prompt()).status_code == 200

    def watches():
        return {m["name"]: m["protection"]["watch"] for m in site.agent.status()["models"]}

    wait_until(lambda: watches() == {MODEL: "watched", OTHER: "watched"}, "both watched", 30)
    page, status = site.agent.get("/").text, site.agent.command("status")
    for title in ("SGLang 1.0.1", f"vLLM {site.vllm.spec.vllm}"):
        assert title in page
        assert title in status
    assert site.kinds_found() == set()


def test_check_reads_the_pair_by_its_addresses_and_by_its_logs(site):
    lab = site.vllm
    code, live = _run("check", "--strict", *(f"--{role}={lab.url(role)}" for role in lab.roles))
    assert (code, live["verdict"]) == (0, "safe"), live

    code, logged = _run("check", *(f"--engine={lab.processes[role].log}" for role in lab.roles))
    assert code == 0, logged
    for found in (live, logged):
        engines = [(e["kind"], e["version"], e["role"]) for e in found["engines"]]
        assert engines == [("vllm", lab.spec.vllm, role) for role in lab.roles]


def test_a_leak_on_vllm_disables_its_model_alone_until_it_is_mended_and_enabled(site):
    lab, cached = site.vllm, prompt(100)
    for role in lab.roles:
        assert [ask(lab.url(role), cached).cached for _ in range(2)] == [0, 96]

    outcome = scenarios.strike(lab, Fault.WRONG_TABLE_ENTRY, has_bystander=False)

    assert (outcome.victim.status >= 500, outcome.wrong_tokens) == (True, 0)
    site.wait_for(sglang=False, vllm=True)
    assert site.states() == {MODEL: "disabled", OTHER: "serving"}
    assert [ask(lab.url(role), prompt()).status for role in lab.roles] == [503, 503]
    assert site.generate(prompt()).status_code == 200

    # Only a probe that passes the latch and both nodes can meet this fault.
    lab.inject(Fault.WRONG_BYTES, victims="")
    with pytest.raises(LabError, match=r"canary|disabled again"):
        site.enable(MODEL)
    lab.inject(None)
    wait_until(lambda: (MODEL, "checksum_mismatch") in site.kinds_found(), "its finding", 30)
    assert site.states()[MODEL] == "disabled"

    enabled = site.enable(MODEL)

    assert (enabled["state"], enabled["kept_out"], enabled["warnings"]) == ("serving", {}, [])
    site.wait_for(sglang=False, vllm=False)
    assert [ask(lab.url(role), cached).cached for role in lab.roles] == [0, 0]
    assert ask(lab.url(), prompt()).status == 200
    assert site.kinds_found() == {(MODEL, "foreign_page"), (MODEL, "checksum_mismatch")}


def test_a_leak_on_sglang_disables_its_model_alone_until_it_is_enabled(site):
    secret = prompt(100)
    site.sglang.inject(Fault.DROP_SALT)
    site.generate(secret, cache_salt="alice")
    site.generate(secret, cache_salt="bob", rid=fresh("victim"))

    site.wait_for(sglang=True, vllm=False)
    # Not sooner: it answers before it caches, and a key that changed in between would crash it.
    site.sglang.inject(None)
    assert site.states() == {MODEL: "serving", OTHER: "disabled"}
    assert site.generate(prompt()).status_code == 503
    assert ask(site.vllm.url(), prompt()).status == 200

    assert site.enable(OTHER)["kept_out"] == {}

    site.wait_for(sglang=False, vllm=False)
    assert site.generate(prompt()).status_code == 200
    assert (OTHER, "cache_identity") in site.kinds_found()
