"""Time per token and to the first token on the real engine, with the hooks and without."""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator

import httpx

from benchmarks.measures import Row, duration, show
from kvwatch.cli.output import note
from kvwatch.lab.cluster import Lab, LabSpec

_PROMPT_TOKENS = 256
_ANSWER_TOKENS = 16
_WARM_UP_PAIRS = 2
_TARGET = 0.01


def _signal(lab: Lab, number: signal.Signals) -> None:
    for process in lab.processes.values():
        os.killpg(process.pid, number)


@contextlib.contextmanager
def _running(lab: Lab) -> Iterator[None]:
    """Both labs exist throughout, and all processes of the idle one are stopped."""
    _signal(lab, signal.SIGCONT)
    time.sleep(0.2)
    try:
        yield
    finally:
        _signal(lab, signal.SIGSTOP)


def _request(lab: Lab, prompt: list[int]) -> tuple[float, float]:
    sampling = {"temperature": 0, "max_new_tokens": _ANSWER_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    with httpx.Client(trust_env=False, timeout=120) as client, _running(lab):
        began, arrivals = time.perf_counter(), {}
        with client.stream("POST", f"{lab.url()}/generate", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    count = json.loads(line.removeprefix("data: "))["meta_info"][
                        "completion_tokens"
                    ]
                    arrivals.setdefault(count, time.perf_counter())
    first = min(arrivals)
    per_token = (arrivals[_ANSWER_TOKENS] - arrivals[first]) / (_ANSWER_TOKENS - first)
    return arrivals[first] - began, per_token


def _one_start(
    sglang: str, pairs: int, rng: random.Random
) -> list[dict[bool, tuple[float, float]]]:
    with contextlib.ExitStack() as stack:
        labs, measured = {}, []
        for hooks in rng.sample([True, False], 2):
            spec = LabSpec(sglang=sglang, prefill_pool=2560, page_size=16, hooks=hooks)
            labs[hooks] = stack.enter_context(Lab(spec, note))
            _signal(labs[hooks], signal.SIGSTOP)
        for pair in range(_WARM_UP_PAIRS + pairs):
            prompt = rng.choices(range(1000, 20000), k=_PROMPT_TOKENS)
            order = (pair % 2 == 0, pair % 2 == 1)
            measured.append({hooks: _request(labs[hooks], prompt) for hooks in order})
        return measured[_WARM_UP_PAIRS:]


def _row(measure: str, starts: list[list[tuple[float, float]]], rng: random.Random) -> Row:
    """Each pair is one request with hooks and the same one without."""
    pairs = [pair for start in starts for pair in start]
    changes = [on / off - 1 for on, off in pairs]
    resampled = [statistics.median(rng.choices(changes, k=len(changes))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(resampled, n=40)
    change = statistics.median(changes)
    by_start = (statistics.median(on / off - 1 for on, off in start) for start in starts)
    noise = f"95%: {low:+.1%} to {high:+.1%}; by start: {', '.join(f'{c:+.1%}' for c in by_start)}"
    on, off = (duration(statistics.median(side)) for side in zip(*pairs, strict=True))
    return Row(measure, on, f"no hooks {off}", f"{change:+.1%} ({noise})", "+1%", change <= _TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sglang", default="1.0.1")
    parser.add_argument("--starts", type=int, default=2, help="fresh starts of both labs")
    parser.add_argument("--pairs", type=int, default=24, help="pairs of requests in each")
    options, rng = parser.parse_args(), random.Random(0)
    starts = [_one_start(options.sglang, options.pairs, rng) for _ in range(options.starts)]
    show(
        [
            _row(measure, [[(p[True][n], p[False][n]) for p in start] for start in starts], rng)
            for n, measure in enumerate(["Lab, time to first token", "Lab, time per token"])
        ]
    )


if __name__ == "__main__":
    main()
