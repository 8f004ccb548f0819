"""A decode-like load on a GPU, with the hooks and without: a CUDA graph, launched a step ahead."""

import collections
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.measures import Row, duration, finish
from benchmarks.steps import CONTEXT, REQUESTS, Decoding

_STEPS, _TURNS = 256, 8
# Each step reads 26 GB of weights, which takes an H100 about 10 ms.
_LAYERS, _WIDTH = 192, 8192


def _graph(device: torch.device) -> Callable[[], None]:
    weights = torch.zeros(8, _WIDTH, _WIDTH, dtype=torch.bfloat16, device=device)
    hidden, graph = weights.new_zeros(REQUESTS, _WIDTH), torch.cuda.CUDAGraph()
    # The first product loads its kernel, which must not happen in a capture.
    result = hidden @ weights[0]
    finish(device)
    with torch.cuda.graph(graph):
        for layer in range(_LAYERS):
            torch.matmul(hidden, weights[layer % len(weights)], out=result)
    return lambda _kept=(weights, hidden, result): graph.replay()


def _turn(case: Decoding, forward: Callable[[], None], *, has_hooks: bool) -> float:
    device = case.engine.rows.device
    batches = list(case.planned(_STEPS)) if has_hooks else [None] * _STEPS
    in_flight = collections.deque()
    finish(device)
    began = time.perf_counter()
    for batch in [*batches, ...]:
        if batch is not ...:
            result = case.launch(batch, forward) if has_hooks else forward()
            in_flight.append((batch, result, torch.cuda.current_stream().record_event()))
        if len(in_flight) > (batch is not ...):
            ended, result, done = in_flight.popleft()
            done.synchronize()
            if has_hooks:
                case.take_result(ended, result)
                case.commit()
    return (time.perf_counter() - began) / _STEPS


def run(device: torch.device) -> list[Row]:
    case, forward = Decoding(CONTEXT, device), _graph(device)
    turns = [[_turn(case, forward, has_hooks=has) for has in (True, False)] for _ in range(_TURNS)]
    case.check()
    changes, (on, off) = [a / b - 1 for a, b in turns], np.median(turns, axis=0)
    ratio = f"{np.median(changes):+.2%} (by turn: {min(changes):+.2%} to {max(changes):+.2%})"
    met = None if min(changes) <= 0.01 < max(changes) else max(changes) <= 0.01
    measure = f"A step of {REQUESTS} requests of {CONTEXT:,} tokens under a decode-like load"
    return [Row(measure, duration(on), f"no hooks {duration(off)}", ratio, "+1%", met)]
