"""One lab with an agent and a folder for each role, shared by the tests of one setup."""

import collections
import contextlib
import dataclasses
import json
import subprocess
import time

import httpx

from kvwatch.agent.config import credentials
from kvwatch.canary import keys
from kvwatch.core.folder import Folder
from kvwatch.core.reports import Counters
from kvwatch.engines import discovery
from kvwatch.engines.http import Client
from kvwatch.lab.agents import LabAgent
from kvwatch.lab.cluster import MODEL
from kvwatch.lab.models import Model
from kvwatch.lab.process import wait_until
from tests.engine import traffic
from tests.engine.forking import ForkingLab
from tests.engine.setups import FROM_GIT, SETUPS

SHARED_KEY = {keys.VARIABLE: "the canary key of both agents in the lab"}


def _post(agent, route, **body):
    """Between tests, where a command's start-up would prove nothing."""
    token = credentials.token_path(Folder(agent.shared), credentials.ADMIN).read_text().strip()
    options = {"headers": {"Authorization": f"Bearer {token}"}, "trust_env": False, "verify": False}
    httpx.post(f"{agent.url}/v1/{route}", json=body, timeout=120, **options).raise_for_status()


class Deployment:
    def __init__(self, setup, model, installs, folder, hooks):
        spec, source = SETUPS[setup], "git" if setup == FROM_GIT else "wheel"
        assert hooks["prefill"] == hooks["decode"]
        spec = dataclasses.replace(spec, model=model, hooks=hooks["decode"])
        self.setup = setup
        self.agent_python = installs.python(source)
        self._baseline = None
        self._added = []
        with contextlib.ExitStack() as stack:
            lab = ForkingLab(spec, print, folder, hooks_source=getattr(installs, source))
            self.lab = stack.enter_context(lab)
            self.agents = {
                role: stack.enter_context(
                    LabAgent(
                        self.lab.kvwatch_dir(role),
                        "--no-canary",
                        python=self.agent_python,
                        env=SHARED_KEY,
                    )
                )
                for role in self.lab.roles
            }
            self.close = stack.pop_all().close
        self.router = self.lab.url()
        self._hooks = dict.fromkeys(self.lab.roles, hooks["decode"])
        # The role that decodes, and its agent.
        self.reader = self.lab.roles[-1]
        self.decode = self.agents[self.reader]

    def prepare(self, hooks):
        """Restart the engines whose hooks differ, and undo what the last test left behind."""
        hooks = {"unified": hooks.get("decode", True)} | hooks
        self.lab.inject(None)
        self.lab.route(*self.lab.roles)
        if not (self.lab.spec.single_node or self.workers()):
            self.lab.start()  # an agent has emptied the router
        is_quick = self.lab.spec.model is not Model.SMOL
        if self._baseline is None and is_quick and not any(self._hooks.values()):
            self._baseline = traffic.greedy_outputs(self.lab)  # it saves a restart later
        for role, agent in self.agents.items():
            if any(model["state"] == "disabled" for model in agent.status()["models"]):
                _post(agent, f"models/{MODEL}/enable", reason="next test", force=True)
            if agent.status()["mode"] != "enforce":
                _post(agent, "mode", mode="enforce")
            if self._hooks[role]:
                agent.wait_for_ranks(mode="enforce", disabled=False)
        for wanted in (False, True):
            if roles := [
                r for r, has in self._hooks.items() if hooks.get(r, True) == wanted != has
            ]:
                self.restart(*roles, hooks=wanted)
        self._known = {finding["id"] for finding in self._all_findings()}
        self._counted = self._handoffs()

    def extend(self, pools):
        """More engines, without hooks. They last until the next restart."""
        if not self._added:
            self._added = list(pools)
            self.lab.add(pools, hooks=False)

    def restart(self, *roles, hooks=True):
        self.lab.remove(*self._added)
        self._added = []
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
            self.prepare(dict.fromkeys(hooks, False))
            self._baseline = self._baseline or traffic.greedy_outputs(self.lab)
            self.prepare(hooks)
        return self._baseline

    def set_mode(self, mode):
        for agent in self.agents.values():
            _post(agent, "mode", mode=mode)
            agent.wait_for_ranks(mode=mode)

    def workers(self):
        """Address -> what the router knows of that worker."""
        listed = httpx.get(f"{self.router}/workers", trust_env=False, timeout=30).json()
        return {worker["url"]: worker for worker in listed["workers"]}

    def ranks(self, role=None):
        engines = self.agents[role or self.reader].status()["engines"]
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

    def counters(self, role=None):
        """The first rank's, as of now."""
        with contextlib.closing(Client(None)) as client:
            reports = discovery.describe(client, self.lab.url(role or self.reader)).reports
        return reports[0].counters if reports else Counters()

    def _handoffs(self):
        """Of every attention group."""
        with contextlib.closing(Client(None)) as client:
            reports = discovery.describe(client, self.lab.url(self.reader)).reports
        counts = (collections.Counter(r.counters.handoffs) for r in reports if r.facts.leader)
        return sum(counts, collections.Counter())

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

        def are_read():
            written = [json.loads(report.read_bytes()) for report in reports]
            read = [rank["counters"] for rank in self.decode.status()["engines"]]
            spools = (agent.shared / "spool" for agent in self.agents.values())
            is_stored = not any(list(spool.glob("*.json")) for spool in spools)
            return is_stored and all(report["counters"] in read for report in written)

        if self._hooks[self.reader]:
            wait_until(rewritten, "fresh reports", 30)
            wait_until(are_read, "the agents to take them", 30)
