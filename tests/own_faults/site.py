"""A healthy lab and its agent, in which kvwatch itself can be broken."""

import concurrent.futures
import contextlib
import itertools
import json
import time
from dataclasses import replace
from pathlib import Path

import httpx

from kvwatch.core.folder import write_atomically
from kvwatch.core.reports import BATCH_BOUND, DEFERRED_RELEASE
from kvwatch.lab.agents import LabAgent
from kvwatch.lab.cluster import ROLES, LabSpec
from kvwatch.lab.faults import VICTIM, Fault
from kvwatch.lab.models import Model
from kvwatch.lab.process import wait_until
from tests.engine import scenarios, traffic
from tests.engine.forking import ForkingLab
from tests.services.disks import SmallDisk
from tests.services.wall_clock import WallClock

_SPEC = LabSpec(
    model=Model.TINY,
    saves_cpu=True,
    context_length=512,
    prefill_pool=768,
    decode_pool=768,
    page_size=16,
    engine_args=("--chunked-prefill-size=64",),
    decode_args=("--num-reserved-decode-tokens=16",),
    # A retry would hide a failure.
    router_args=("--disable-circuit-breaker", "--disable-retries"),
    engine_env={DEFERRED_RELEASE: "1", BATCH_BOUND: "256"},
)
_PROMPTS = [traffic.tokens(length, length) for length in (150, 20, 100)]
FROZEN_AFTER_S = 8
_numbers = itertools.count()


class Site:
    def __init__(self, version, folder):
        self._setting = folder / "sabotage.json"
        self.sabotage()
        self.clocks = {name: WallClock(folder / f"{name}-clock") for name in ("engine", "agent")}
        config = folder / "agent.yaml"
        config.write_text(f"frozen_after_s: {FROZEN_AFTER_S}")
        with contextlib.ExitStack() as stack:
            self.disk = disk = stack.enter_context(SmallDisk(folder / "shared"))
            env = {
                "PYTHONPATH": str(Path(__file__).with_name("saboteur")),
                "KVWATCH_LAB_SABOTAGE": str(self._setting),
                "KVWATCH_DIR": str(disk.outside),
                **self.clocks["engine"].env,
            }
            spec = replace(_SPEC, sglang=version, engine_env=_SPEC.engine_env | env)
            self.lab = stack.enter_context(ForkingLab(spec, print, folder))
            options = ("--no-canary", "--config", str(config))
            self.agent = stack.enter_context(
                LabAgent(disk.path, *options, python=disk.wrap(), env=self.clocks["agent"].env)
            )
            self.agent.wait_for_ranks(mode="enforce")
            self._known = set()
            self._right = self._answers()
            self.close = stack.pop_all().close

    def sabotage(self, **setting):
        """See the saboteur. Returns the name of the error that it will raise."""
        error = f"Sabotage{next(_numbers)}Error"
        content = json.dumps({"error": error, "every": 1} | setting).encode()
        write_atomically(self._setting, content, durable=False)
        return error

    def restart(self):
        for role in ROLES:
            self.lab.processes[role].terminate(0.5)
        self.lab.start(*ROLES)

    def revive(self):
        """An error ends the ledger until the engine restarts. This saves that restart."""
        traffic.flush_caches(self.lab)
        self.sabotage(revival=next(_numbers))
        for role in ROLES:
            report = self._get(role, "/server_info").json()["internal_states"][0]["kvwatch"]
            assert set(json.loads(report)["coverage"].values()) == {"active"}

    def forget_findings(self):
        self._known = {finding["id"] for finding in self.agent.findings()}

    def findings(self):
        """The new ones, less preflight's, which come of the engine's version."""
        found = [f for f in self.agent.findings() if f["id"] not in self._known]
        return [finding for finding in found if finding["kind"] != "unsafe_config"]

    def assert_serves(self):
        """Traffic that passes through the hooks, and is answered as it is with nothing broken."""
        assert self._answers() == self._right
        self._retract()
        for role in ROLES:
            traffic.post(self.lab.url(role), "/abort_request", {"abort_all": True})
            self._get(role, "/server_info")
        rejected = {"input_ids": [9] * 20, "return_logprob": True, "logprob_start_len": 99}
        assert traffic.generate(self.lab.url(), 1, **rejected).status_code == 400
        health_check = {"input_ids": [9], "bootstrap_room": next(_numbers) + 1}
        answer = traffic.generate(self.lab.url("decode"), 1, **traffic.FAKE | health_check)
        assert answer.status_code == 200, answer.text
        self.lab.check()

    def assert_only_blind(self, *words):
        def is_reported():
            details = [f["detail"] for f in self.findings() if f["kind"] == "blind"]
            return any(all(word in detail for word in words) for detail in details)

        wait_until(is_reported, f"a `blind` finding that says {words}", 20)
        time.sleep(0.3)
        assert [f for f in self.findings() if f["kind"] != "blind"] == []
        assert {model["state"] for model in self.agent.status()["models"]} == {"serving"}

    def _get(self, role, path):
        url = self.lab.url(role) + path
        return httpx.get(url, trust_env=False, verify=False, timeout=30).raise_for_status()

    def _answers(self):
        traffic.flush_caches(self.lab)
        prompts = [*_PROMPTS, _PROMPTS[0][:130]]
        answers = [traffic.generate(self.lab.url(), 3, 30, input_ids=ids) for ids in prompts]
        return [answer.raise_for_status().json()["output_ids"] for answer in answers]

    def _retract(self):
        self.lab.inject(Fault.RETRACT)
        prompts = [traffic.tokens(70, seed) for seed in range(2)]
        rids = [scenarios.rid(VICTIM) for _ in prompts]

        def ask(prompt, rid):
            answer = traffic.generate(self.lab.url(), 30, 30, input_ids=prompt, rid=rid)
            return len(answer.raise_for_status().json()["output_ids"])

        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert list(pool.map(ask, prompts, rids)) == [30, 30]
        self.lab.inject(None)
