"""Runs one case on a lab under one protection, and notes what came of it."""

import contextlib
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from kvwatch.lab.agents import LabAgent
from kvwatch.lab.process import wait_until
from tests.engine import canary_trials, scenarios, traffic
from tests.engine.steering import SteeredLab
from tests.scorecard.cases import SHORT_PREFILL, SLOW_PREFILL

_SPEC = replace(
    canary_trials.SMALL,
    prefill_pool=canary_trials.SMALL.decode_pool,
    page_size=16,
    router_args=("--disable-circuit-breaker",),
)
_ROUND_TIMEOUT_S = 600


@dataclass(frozen=True)
class Score:
    wrong_tokens: int
    kinds: frozenset = frozenset()
    disabled_after_s: float | None = None


@contextlib.contextmanager
def opened(folder, progress, *, hooks):
    with SteeredLab(replace(_SPEC, hooks=hooks), progress, folder) as lab:
        lab.add({SHORT_PREFILL: canary_trials.SMALL.prefill_pool, SLOW_PREFILL: _SPEC.prefill_pool})
        yield Bench(lab)


class Bench:
    """What the scenarios of the real-engine tests take for a deployment."""

    reader = "decode"

    def __init__(self, lab):
        self.lab = lab
        self.router = lab.url()
        self.right = scenarios.victim(self)
        self._began = 0

    def begins(self):
        """The first request that can meet the fault is about to be sent."""
        self._began = time.time()

    def unprotected(self, case):
        self.lab.route(*case.engines)
        return Score(self._meet(case))

    def with_canary(self, case):
        """Its best chance: the fault strikes every request, and a round is due at once."""
        wrong_tokens = self.unprotected(case).wrong_tokens
        self.lab.route(*case.engines)
        case.strike(self.lab, victims="")
        folder = Path(tempfile.mkdtemp(prefix="canary-", dir=self.lab.folder))
        with (
            canary_trials.other_traffic(self.lab),
            LabAgent(folder, "--router", self.router) as agent,
        ):
            self.begins()
            lanes = len(case.engines) - 1

            def has_ended():
                time.sleep(1)
                self.lab.check()
                rounds = agent.process.output().count("Canary for")
                return rounds >= lanes or self._score(agent, 0).kinds

            wait_until(has_ended, "a round on each prefill node", _ROUND_TIMEOUT_S)
            time.sleep(1)
            score = self._score(agent, wrong_tokens)
        self._calm_down()
        self.lab.start()  # a disable has emptied the router
        if scenarios.victim(self).tokens != self.right.tokens:  # the fault has left damage behind
            self.lab.start(*case.engines)
        return score

    def with_hooks(self, case):
        self.lab.route(*case.engines)
        with LabAgent(self.lab.kvwatch_dir(), "--no-canary") as agent:
            agent.wait_for_ranks(disabled=False)
            earlier = {finding["id"] for finding in agent.findings()}
            wrong_tokens = self._meet(case)
            score = self._score(agent, wrong_tokens, earlier)
            if score.disabled_after_s is not None:
                (model,) = agent.status()["models"]
                agent.command("enable", model["name"], "--reason", "next case", "--force")
        return score

    def _meet(self, case):
        wrong_tokens = case.meet(self, case)
        self._calm_down()
        return wrong_tokens

    def _calm_down(self):
        self.lab.inject(None)
        time.sleep(2)  # for late writes, and for findings
        traffic.flush_caches(self.lab)
        self.lab.check()

    def _score(self, agent, wrong_tokens, earlier=()):
        """Preflight's findings come of the engine's version, whatever the case."""
        kinds = {f["kind"] for f in agent.findings() if f["id"] not in earlier} - {"unsafe_config"}
        latches = [model["latch"] for model in agent.status()["models"] if model["latch"]]
        after_s = latches[0]["since"] - self._began if latches else None
        return Score(wrong_tokens, frozenset(kinds), after_s)
