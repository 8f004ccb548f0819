"""The hooks' time on a real decode scheduler's thread, against the engine's own, by py-spy."""

import argparse
import collections
import concurrent.futures
import random
import re
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from benchmarks import engines
from benchmarks.measures import Row, show
from kvwatch.cli.output import note
from kvwatch.lab.cluster import LabSpec
from kvwatch.lab.models import Model
from kvwatch.lab.process import run
from kvwatch.lab.vllm.cluster import VllmSpec

_CLIENTS, _PROMPT_TOKENS, _ANSWER_TOKENS = 40, 100, 64
_WARM_UP_S, _FEWEST_RUNNING, _TARGET = 5, 16, 0.05
# SGLang admits a request only if it has 512 tokens to spare for each.
_POOLS = dict.fromkeys(("prefill_pool", "decode_pool"), 24_576)
_SGLANG = LabSpec(
    sglang="1.0.1", model=Model.TINY, decode_args=("--max-running-requests=32",), **_POOLS
)
_LABS = {
    "sglang-1": replace(_SGLANG, page_size=1),
    "sglang-16": replace(_SGLANG, page_size=16),
    "vllm-32": VllmSpec(
        model=Model.TINY_QWEN,
        saves_cpu=True,
        engine_args=("--max-num-seqs=32",),
        engine_env={"VLLM_LOG_STATS_INTERVAL": "1"},
        **_POOLS,
    ),
}
_PROCESS = re.compile("schedul|EngineCor")
_THREAD = re.compile("run_scheduler_process|run_engine_core")
_RUNNING = re.compile(r"(?:#running-req|Running): (\d+)")
# The hooks call the engine's own functions from here.
_PASSING_ON = re.compile(
    r"\S*((wrapper|wrapped|of_class) \(.*engine_hooks/"
    r"|(<lambda>|serve|_prepare) \(.*engine_hooks/vllm/)"
)
# On a GPU these would only be enqueued. An idle scheduler's time is not work.
_NOT_OWN = re.compile(
    r"\S*\b((forward|sample) \(.*/model_runner\.py|on_idle |forward \(.*/vllm/model_executor/)"
    r"|.*/(kvwatch_lab_vllm/(kernels|shortcuts)|triton/runtime/interpreter)\.py"
)


def _ask(lab: engines.AnyLab, seed: int, done: threading.Event) -> None:
    rng = random.Random(seed)
    with httpx.Client(trust_env=False, timeout=120) as client:
        while not done.is_set():
            prompt = rng.choices(range(1000, 20000), k=_PROMPT_TOKENS)
            list(engines.generate(client, lab, prompt, _ANSWER_TOKENS, streams=False))


def _sample(spec: engines.Spec, seconds: int) -> tuple[str, list[int]]:
    """The stacks, and how many requests were running each time that the engine said so."""
    with engines.lab_of(spec) as lab, tempfile.NamedTemporaryFile("r") as stacks:
        decode, done = lab.processes["decode"], threading.Event()
        children = psutil.Process(decode.pid).children(recursive=True)
        (scheduler,) = (child for child in children if _PROCESS.search(child.name()))
        with concurrent.futures.ThreadPoolExecutor(_CLIENTS) as pool:
            clients = [pool.submit(_ask, lab, seed, done) for seed in range(_CLIENTS)]
            try:
                time.sleep(_WARM_UP_S)
                since = len(decode.output())
                run(
                    *(Path(sys.executable).with_name("py-spy"), "record", f"--pid={scheduler.pid}"),
                    *(f"--duration={seconds}", "--rate=200", "--format=raw", "--full-filenames"),
                    f"--output={stacks.name}",
                )
                running = _RUNNING.findall(decode.output()[since:])
            finally:
                done.set()
        for client in clients:
            client.result()
        return stacks.read(), [*map(int, running)]


def attribute(stacks: str) -> tuple[collections.Counter[str], int, int]:
    """The hooks' samples by handler, the engine's own outside the forward pass, and all."""
    hooks, own, total = collections.Counter[str](), 0, 0
    for line in stacks.splitlines():
        stack, _, count = line.rpartition(" ")
        if not _THREAD.search(stack):
            continue
        frames, total = stack.split(";"), total + int(count)
        passed_on = [at for at, frame in enumerate(frames[:-1]) if _PASSING_ON.match(frame)]
        inner = frames[max(passed_on, default=-1) + 1 :]
        handlers = [frame for frame in inner if "/kvwatch/" in frame.rpartition("site-packages")[2]]
        if any(_NOT_OWN.match(frame) for frame in frames) and not handlers:
            continue
        if handlers:
            hooks[next((h for h in handlers if "wrappe" not in h), "wrapper").split()[0]] += int(
                count
            )
        else:
            own += int(count)
    return hooks, own, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="of sampling in each lab")
    parser.add_argument("--only", choices=_LABS, action="append", help="an engine and a page size")
    parser.add_argument("--keep", type=Path, help="a folder for the stacks")
    options, rows = parser.parse_args(), []
    for lab in options.only or _LABS:
        stacks, running = _sample(_LABS[lab], options.seconds)
        if options.keep:
            (options.keep / f"{lab}.txt").write_text(stacks)
        assert "_faults.py" not in stacks, "the lab's faults would count as the engine's time"
        hooks, own, total = attribute(stacks)
        share, batch = hooks.total() / own, sum(running) / len(running)
        note(", ".join(f"{name} {count / own:.1%}" for name, count in hooks.most_common(12)))
        rows.append(
            Row(
                f"{lab}: decode's scheduler, {batch:.0f} running requests",
                f"{hooks.total() / total:.1%} of the thread",
                f"the engine outside the forward pass {own / total:.1%}",
                f"{share:.1%} of {own:,} samples",
                f"{_TARGET:.0%}",
                share <= _TARGET if batch >= _FEWEST_RUNNING else None,
            )
        )
    show(rows)


if __name__ == "__main__":
    main()
