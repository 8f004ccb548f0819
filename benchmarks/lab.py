"""Time per token and to the first token on the real engine, with the hooks on and off.

Two starts of one engine differ by more than the hooks cost. So both labs have the hooks, and swap
after each prompt which of them has them switched on.
"""

import argparse
import concurrent.futures
import contextlib
import json
import math
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import numpy as np

from benchmarks import engines
from benchmarks.measures import Row, duration, show
from benchmarks.turns import Pausable, taking_turns
from kvwatch.cli.output import note
from kvwatch.core.reports import Handoff
from kvwatch.engine_hooks.sglang import targets
from kvwatch.engine_hooks.vllm import core, plugin
from kvwatch.engines import discovery
from kvwatch.engines.http import Client
from kvwatch.lab.cluster import LabSpec
from kvwatch.lab.servers import ROLES
from kvwatch.lab.speculation import Speculation
from kvwatch.lab.tiers import Tier
from kvwatch.lab.vllm.cluster import VllmSpec

_PROMPT_TOKENS = 256
# The steps after the first token then include one sweep.
_ANSWER_TOKENS = 33
_TARGET = 0.01
_MEASURES = ("time to first token", "time per token")
_PLAIN = LabSpec(
    sglang="1.0.1",
    prefill_pool=2560,
    page_size=16,
    saves_cpu=True,
    # The hooks must not be switched in the middle of a request.
    router_args=("--disable-health-check",),
)
_LABS = {
    "plain": _PLAIN,
    "speculation": replace(_PLAIN, speculation=Speculation.EAGLE),
    "hicache": replace(_PLAIN, tiers=(Tier.HOST,)),
    "vllm": VllmSpec(saves_cpu=True, engine_env={"VLLM_SERVER_DEV_MODE": "1"}),
}
_HOOKS = sorted({*targets.HOOKS, *core._TARGETS, *plugin._TARGETS, "prepare"})
# In the order of their cells, which follow the switch.
_TIMED = [(role, hook) for role in ROLES for hook in _HOOKS]


@dataclass(frozen=True)
class Timed:
    seconds: float
    # The CPU time around each hook's target, in that time.
    around_s: np.ndarray


# One prompt with the hooks on, and on the other lab with them off.
Pair = tuple[Timed, Timed]


class Switched(Pausable):
    def __init__(self, lab: engines.AnyLab, cells: np.memmap) -> None:
        super().__init__(lab)
        self._lab, self._cells, self._checked = lab, cells, 0

    def switch(self, *, on: bool) -> None:
        """One flush waits for the last request's end, and one lets the ledger begin afresh."""
        engines.flush_caches(self._lab)
        self._cells[0], self._checked = on, self._checked + on
        engines.flush_caches(self._lab)

    def request(self, client: httpx.Client, prompt: list[int]) -> list[Timed]:
        began, at_token = self._now(), dict[int, np.ndarray]()
        for length in filter(None, engines.generate(client, self._lab, prompt, _ANSWER_TOKENS)):
            at_token.setdefault(length, self._now())
        first = min(at_token)
        per_token = (at_token[_ANSWER_TOKENS] - at_token[first]) / (_ANSWER_TOKENS - first)
        return [Timed(times[0], times[1:]) for times in (at_token[first] - began, per_token)]

    def check(self) -> None:
        """Just the requests that had the hooks on were verified, and every check stayed on."""
        self._cells[0] = True
        with contextlib.closing(Client(None)) as client:
            (report,) = discovery.describe(client, self._lab.url("decode")).reports
        assert report.counters.handoffs[Handoff.VERIFIED.value] == self._checked, report.counters
        assert not list(self._lab.kvwatch_dir().glob("spool/*.json")), "the hooks found something"

    def _now(self) -> np.ndarray:
        return np.append(self.clock(), self._cells[1:])


@contextlib.contextmanager
def _started(spec: engines.Spec) -> Iterator[tuple[engines.AnyLab, np.memmap]]:
    with tempfile.NamedTemporaryFile() as file:
        cells = np.memmap(file.name, np.float64, "w+", shape=1 + len(_TIMED))
        cells[0] = True
        places = {role: {hook: 1 + _TIMED.index((role, hook)) for hook in _HOOKS} for role in ROLES}
        env = {
            "PYTHONPATH": str(Path(__file__).with_name("switched")),
            "KVWATCH_LAB_SWITCH": file.name,
            "KVWATCH_LAB_PLACES": json.dumps(places),
        }
        with engines.lab_of(spec, **env) as lab:
            yield lab, cells


def _run(spec: engines.Spec, rounds: int, rng: random.Random) -> list[list[Pair]]:
    """The pairs of each measure. In a round of two, each lab has the hooks on once."""
    with contextlib.ExitStack() as stack:
        labs = [Switched(*stack.enter_context(_started(spec))) for _ in range(2)]
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=120))
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2))
        stack.enter_context(taking_turns(tuple(labs)))
        measured = []
        for _ in range(2 * (1 + rounds)):  # the first warms them up
            labs.reverse()
            for lab in labs:
                lab.switch(on=lab is labs[0])
            time.sleep(rng.uniform(0.2, 0.4))
            prompt = rng.choices(range(1000, 20000), k=_PROMPT_TOKENS)
            on, off = [pool.submit(lab.request, client, prompt) for lab in labs]
            measured.append(list(zip(on.result(), off.result(), strict=True)))
        for lab in labs:
            lab.check()
        return [list(measure) for measure in zip(*measured[2:], strict=True)]


def _interval(changes: list[float], rng: random.Random) -> tuple[str, bool | None]:
    """Of their mean. A resampling of few would be too narrow, so this is a bootstrap of t."""
    mean, count = statistics.fmean(changes), len(changes)

    def t() -> float:
        drawn = rng.choices(changes, k=count)
        return abs(statistics.fmean(drawn) - mean) / (statistics.stdev(drawn) or math.ulp(1))

    reach = statistics.quantiles([t() for _ in range(1000)], n=20)[-1] * statistics.stdev(changes)
    low, high = mean - reach, mean + reach
    met = None if low <= _TARGET < high else high <= _TARGET
    return f"{mean:+.2%} (95%: {low:+.2%} to {high:+.2%})", met


def compare(measure: str, pairs: list[Pair], rng: random.Random) -> list[Row]:
    """Within a round, the difference between the two labs cancels."""
    ratios = [on.seconds / off.seconds for on, off in pairs]
    rounds = [math.sqrt(a * b) - 1 for a, b in zip(ratios[::2], ratios[1::2], strict=True)]
    by_hook = np.array([on.around_s - off.around_s for on, off in pairs])
    hooks_s = by_hook.sum(1).tolist()
    shares = [own / (on.seconds - own) for own, (on, _) in zip(hooks_s, pairs, strict=True)]
    largest = sorted(zip(by_hook.mean(0), _TIMED, strict=False), reverse=True)[:12]
    note(", ".join(f"{role}'s {hook} {duration(seconds)}" for seconds, (role, hook) in largest))
    on, off = (duration(statistics.median(t.seconds for t in s)) for s in zip(*pairs, strict=True))
    hooks = duration(statistics.fmean(hooks_s))
    (change, met), (share, is_small) = _interval(rounds, rng), _interval(shares, rng)
    return [
        Row(measure, on, f"hooks off {off}", change, "+1%", met),
        Row("The hooks' CPU time in it", hooks, "the rest", share, "+1%", is_small),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_LABS, action="append", help="all by default")
    parser.add_argument("--rounds", type=int, default=60, help="of two prompts for both labs")
    options, rng = parser.parse_args(), random.Random(0)
    if options.rounds < 5:
        parser.error("an interval needs 5 rounds or more")
    for lab in options.only or _LABS:
        measured = zip(_MEASURES, _run(_LABS[lab], options.rounds, rng), strict=True)
        show([row for name, pairs in measured for row in compare(f"{lab}: {name}", pairs, rng)])


if __name__ == "__main__":
    main()
