"""Time per token and to the first token on the real engine, with the hooks and without."""

import argparse
import concurrent.futures
import contextlib
import json
import random
import statistics
import time
from dataclasses import replace

import httpx

from benchmarks.measures import Row, duration, show
from benchmarks.turns import Pausable, taking_turns
from kvwatch.cli.output import note
from kvwatch.lab.cluster import Lab, LabSpec
from kvwatch.lab.speculation import Speculation
from kvwatch.lab.tiers import Tier

_PROMPT_TOKENS = 256
# The steps after the first token then include one sweep.
_ANSWER_TOKENS = 33
_WARM_UP_PAIRS = 2
_TARGET = 0.01
# With fewer, the interval leaves out how much two starts differ.
_FEWEST_STARTS = 3
_MEASURES = ("time to first token", "time per token")
_PLAIN = LabSpec(sglang="1.0.1", prefill_pool=2560, page_size=16, saves_cpu=True)
_LABS = {
    "plain": _PLAIN,
    "speculation": replace(_PLAIN, speculation=Speculation.EAGLE),
    "hicache": replace(_PLAIN, tiers=(Tier.HOST,)),
}
# The seconds of one request with hooks, and of the same one without.
Pair = tuple[float, float]


def _request(client: httpx.Client, lab: Pausable, prompt: list[int]) -> tuple[float, float]:
    sampling = {"temperature": 0, "max_new_tokens": _ANSWER_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    began, engine_holds = lab.clock(), dict[int, float]()
    with client.stream("POST", f"{lab.url}/generate", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                meta = json.loads(line.removeprefix("data: "))["meta_info"]
                engine_holds.setdefault(meta["completion_tokens"], lab.clock())
    first = min(engine_holds)
    per_token = (engine_holds[_ANSWER_TOKENS] - engine_holds[first]) / (_ANSWER_TOKENS - first)
    return engine_holds[first] - began, per_token


def _one_start(spec: LabSpec, pairs: int, rng: random.Random) -> list[list[Pair]]:
    """The pairs of each measure."""
    with contextlib.ExitStack() as stack:
        labs, measured = {}, []
        for hooks in rng.sample([True, False], 2):
            labs[hooks] = Pausable(stack.enter_context(Lab(replace(spec, hooks=hooks), note)))
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=120))
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2))
        stack.enter_context(taking_turns(list(labs.values())))
        for _ in range(_WARM_UP_PAIRS + pairs):
            time.sleep(rng.uniform(0.2, 0.4))
            prompt = rng.choices(range(1000, 20000), k=_PROMPT_TOKENS)
            on, off = [pool.submit(_request, client, labs[h], prompt) for h in (True, False)]
            measured.append(list(zip(on.result(), off.result(), strict=True)))
        return [list(measure) for measure in zip(*measured[_WARM_UP_PAIRS:], strict=True)]


def compare(measure: str, starts: list[list[Pair]], rng: random.Random) -> Row:
    """Two starts of one engine differ too, so the interval draws starts as well as pairs."""
    changes = [[on / off - 1 for on, off in start] for start in starts]

    def resampled() -> float:
        drawn = rng.choices(changes, k=len(changes))
        return statistics.median(c for start in drawn for c in rng.choices(start, k=len(start)))

    low, *_, high = statistics.quantiles([resampled() for _ in range(2000)], n=40)
    change = statistics.median(c for start in changes for c in start)
    by_start = ", ".join(f"{statistics.median(start):+.1%}" for start in changes)
    ratio = f"{change:+.1%} (95%: {low:+.1%} to {high:+.1%}; by start: {by_start})"
    sides = zip(*(pair for start in starts for pair in start), strict=True)
    on, off = (duration(statistics.median(side)) for side in sides)
    met = None if len(starts) < _FEWEST_STARTS or low <= _TARGET < high else high <= _TARGET
    return Row(measure, on, f"no hooks {off}", ratio, "+1%", met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_LABS, action="append", help="all by default")
    parser.add_argument("--starts", type=int, default=5, help="fresh starts of both labs")
    parser.add_argument("--pairs", type=int, default=24, help="pairs of requests in each")
    options, rng = parser.parse_args(), random.Random(0)
    rows = []
    for lab in options.only or _LABS:
        starts = [_one_start(_LABS[lab], options.pairs, rng) for _ in range(options.starts)]
        for number, measure in enumerate(_MEASURES):
            rows.append(compare(f"{lab}: {measure}", [start[number] for start in starts], rng))
    show(rows)


if __name__ == "__main__":
    main()
