"""One lab with an agent and a folder for each role, shared by the tests of one setup."""

import contextlib
import dataclasses
import json
import subprocess
import time

from kvwatch.lab.agents import LabAgent
from kvwatch.lab.cluster import MODEL, ROLES, Lab, LabSpec
from kvwatch.lab.process import wait_until
from kvwatch.survey import live
from kvwatch.survey.client import Client
from tests.engine import traffic

_SHORT_POOL = LabSpec(
    folder_per_role=True,
    engine_args=("--chunked-prefill-size=256", "--log-requests"),
    # These tests fail many requests in a row, and the breaker would then stay open for a minute.
    router_args=("--disable-circuit-breaker",),
)
_PAGED = dataclasses.replace(
    _SHORT_POOL,
    prefill_pool=2560,
    page_size=16,
    engine_env={"SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES": "4096"},
    decode_args=("--disaggregation-decode-enable-radix-cache",),
)
# Name -> the lab, and where its hooks and agents are installed from.
SETUPS = {
    "0.5.19": (_SHORT_POOL, "wheel"),
    "1.0.1": (dataclasses.replace(_PAGED, sglang="1.0.1"), "git"),
    "0.5.20": (dataclasses.replace(_PAGED, sglang="0.5.20"), "wheel"),
    "0.5.22": (dataclasses.replace(_PAGED, sglang="0.5.22"), "wheel"),
    "0.5.23": (dataclasses.replace(_PAGED, sglang="0.5.23", checksum="full"), "wheel"),
    "tp3": (dataclasses.replace(_SHORT_POOL, tp_size=3), "wheel"),
}
PAGED = ("1.0.1", "0.5.20", "0.5.22", "0.5.23")
SHORT_POOL = ("0.5.19", "tp3")


class Deployment:
    def __init__(self, setup, installs, folder, hooks):
        spec, source = SETUPS[setup]
        assert hooks["prefill"] == hooks["decode"]
        spec = dataclasses.replace(
            spec, hooks=hooks["decode"], hooks_source=getattr(installs, source)
        )
        self.setup = setup
        self.agent_python = installs.python(source)
        self._hooks = dict(hooks)
        self._baseline = None
        with contextlib.ExitStack() as stack:
            self.lab = stack.enter_context(Lab(spec, print, folder))
            self.agents = {
                role: stack.enter_context(
                    LabAgent(self.lab.kvwatch_dir(role), "--no-canary", python=self.agent_python)
                )
                for role in ROLES
            }
            self.close = stack.pop_all().close
        self.router = self.lab.url()
        self.decode = self.agents["decode"]

    def prepare(self, hooks):
        """Restart the engines whose hooks differ, and undo what the last test left behind."""
        self.lab.inject(None)
        if self._baseline is None and not any(self._hooks.values()):
            self._baseline = traffic.greedy_outputs(self.lab)
        for role, agent in self.agents.items():
            if any(model["state"] == "disabled" for model in agent.status()["models"]):
                agent.command("enable", MODEL, "--reason", "next test")
            if agent.status()["mode"] != "enforce":
                agent.command("mode", "enforce")
            if self._hooks[role]:
                agent.wait_for_ranks(mode="enforce", disabled=False)
        for wanted in (False, True):
            if roles := [r for r in ROLES if hooks[r] == wanted != self._hooks[r]]:
                self.restart(*roles, hooks=wanted)
        self._known = {finding["id"] for finding in self._all_findings()}
        self._counted = self._handoffs()

    def restart(self, *roles, hooks=True):
        for role in roles:
            if self._hooks[role]:  # or its agent would report it silent
                self.lab.processes[role].terminate()
            self._hooks[role] = hooks
        self.lab.start(*roles, hooks=hooks)

    @property
    def baseline(self):
        """What the engines answer without hooks."""
        if self._baseline is None:
            hooks = dict(self._hooks)
            self.prepare(dict.fromkeys(ROLES, False))
            self.prepare(hooks)
        return self._baseline

    def set_mode(self, mode):
        self.decode.command("mode", mode)
        self.decode.wait_for_ranks(mode=mode)

    def ranks(self, role="decode"):
        engines = self.agents[role].status()["engines"]
        return [engine for engine in engines if engine["state"] == "live"]

    def findings(self):
        """Those of this test, oldest first."""
        self.let_reports_land()
        return [f for f in reversed(self._all_findings()) if f["id"] not in self._known]

    def handoffs(self):
        """This test's handoffs by result, less the router's own health checks."""
        now = self._handoffs()
        new = {result: count - self._counted.get(result, 0) for result, count in now.items()}
        return {result: count for result, count in new.items() if count and result != "fake"}

    def kvwatch(self, *arguments):
        """Runs a command that prints JSON. Returns its exit status and that."""
        command = [self.agent_python, "-I", "-m", "kvwatch", *arguments, "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    def is_disabled(self):
        return self.decode.get(f"/readyz/{MODEL}").json()["state"] == "disabled"

    def wait_until_disabled(self):
        wait_until(self.is_disabled, "the model to be disabled", 30)
        self.decode.wait_for_ranks(disabled=True)

    def _handoffs(self):
        with contextlib.closing(Client(None)) as client:
            reports = live.describe(client, self.lab.url("decode")).reports
        return reports[0].counters.handoffs if reports else {}

    def _all_findings(self):
        """Less preflight's, which come of how the engines were started and not of any request."""
        found = (finding for agent in self.agents.values() for finding in agent.findings())
        return [finding for finding in found if finding["kind"] != "unsafe_config"]

    def let_reports_land(self):
        """Until the agent has read a report that each decode rank began to write after now."""
        began = time.time()
        reports = list((self.decode.shared / "engines").glob("*.json"))

        def rewritten():
            return all(report.stat().st_mtime > began + 0.05 for report in reports)

        if self._hooks["decode"]:
            wait_until(rewritten, "fresh reports", 30)
            time.sleep(0.8)  # the agent reads them twice a second
