"""What the benchmarks on a real engine do differently for SGLang and for vLLM."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import httpx

from kvwatch.cli.output import note
from kvwatch.lab.cluster import MODEL, Lab, LabSpec
from kvwatch.lab.process import wait_until
from kvwatch.lab.vllm.cluster import VllmLab, VllmSpec
from tests.engine import traffic

Spec, AnyLab = LabSpec | VllmSpec, Lab | VllmLab


def lab_of(spec: Spec, folder: Path | None = None, **env: str) -> AnyLab:
    """Without the lab's faults, whose look at their file would pass for the engine's own time."""
    spec = replace(spec, engine_env={**spec.engine_env, **env, "KVWATCH_LAB_FAULT_FILE": ""})
    return (VllmLab if isinstance(spec, VllmSpec) else Lab)(spec, note, folder)


def generate(
    client: httpx.Client, lab: AnyLab, prompt: list[int], tokens: int, *, streams: bool = True
) -> Iterator[int]:
    """Yields the answer's length whenever more of it has come, if it `streams`."""
    greedy, length = {"temperature": 0, "ignore_eos": True}, 0
    if is_vllm := isinstance(lab, VllmLab):
        route, body = "/v1/completions", greedy | {"model": MODEL, "return_token_ids": True}
        body |= {"prompt": prompt, "max_tokens": tokens}
    else:
        sampling = greedy | {"max_new_tokens": tokens}
        route, body = "/generate", {"input_ids": prompt, "sampling_params": sampling}
    with client.stream("POST", lab.url() + route, json=body | {"stream": streams}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                frame = json.loads(line.removeprefix("data: "))
                if is_vllm:
                    yield (length := length + len(frame["choices"][0]["token_ids"]))
                else:
                    yield frame["meta_info"]["completion_tokens"]


def flush_caches(lab: AnyLab) -> None:
    """It waits until no request holds a page. vLLM must be in development mode."""
    if isinstance(lab, Lab):
        traffic.flush_caches(lab, storage=False)
        return
    reset = "/reset_prefix_cache"
    for url in map(lab.url, lab.roles):
        wait_until(lambda url=url: traffic.post(url, reset, {}).json()["success"], "a flush", 90)
