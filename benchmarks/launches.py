"""Counts kernel launches and copies on a GPU's path, which runs here under Triton's interpreter."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from benchmarks.measures import Row, at_most
from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device import streams
from kvwatch.detectors.ledger.seals import SWEEP_EVERY_STEPS
from kvwatch.engine_hooks.sglang.record import record_of
from kvwatch.engine_hooks.sglang.transports import handoff_buffers
from tests.rig import kernels, parts
from tests.rig.scheduler import Scheduler

_LENGTHS = (8192, 131_072, 1_048_576)
# The interpreter takes long over each program, so each gets more pages. No count depends on that.
_SIZES = {"TILE_WORDS": 1 << 17, "BLOCK": 1 << 16}


@dataclass
class Counted:
    """The names of what was launched, beyond a quiet step's."""

    life: list[str]
    step: list[str]
    sweep: list[str]
    # Forms of kernels that warm-up had not loaded.
    late_forms: set[kernels.Form]


def count(page_size: int, tokens: int) -> Counted:
    """A decode rank with a prefix cache, every check on, and two kinds of buffer in a handoff."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(kernels.interpreted())
        for module in kernels.modules() if tokens >= _LENGTHS[0] else ():
            for name in _SIZES.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, _SIZES[name]))
        pages = (tokens + 200) // page_size + 8
        pool = parts.Pool(pages, page_size)
        allocator = parts.Allocator(pages, page_size, pool)
        engine = Scheduler(
            allocator, rows=(2, tokens + 200), computes=False, sweep_pages=tokens // 256
        )
        # Plain uploads stand for the engine's own, and its cache takes no page.
        engine._upload = lambda tensor: tensor
        engine.tree_cache._keys = lambda *_: []
        columns = pool.get_contiguous_buf_infos()
        kv_args = SimpleNamespace(page_size=page_size, state_types=[SimpleNamespace(value="dsa")])
        kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens = columns
        kv_args.state_data_ptrs, kv_args.state_data_lens, kv_args.state_item_lens = (
            [column] for column in columns
        )
        buffers = handoff_buffers(kv_args, torch.device("cpu"), streams.InlineStream())
        buffers.warm_up()
        warm = set(log.forms)
        stack.enter_context(kernels.TorchLaunches(log))

        def during(work: object) -> list[str]:
            log.launches.clear()
            work()
            return list(log.launches)

        # Its steps leave claims waiting, which the request's own events then have to enter.
        engine.receive(parts.Request("running", [1] * (page_size - 1 or 3), [0] * 99))
        engine.kv.seals._steps = SWEEP_EVERY_STEPS - 6
        steps = [during(engine.step) for _ in range(7)]
        quiet, sweep = steps[-1], steps[-2]
        req = parts.Request("counted", np.full(tokens, 2), [0] * 99)

        def verify() -> None:
            row = engine.rows[req.kv.req_pool_idx, :tokens:page_size].numpy() // page_size
            for spans in ([buffers.kv_span(row)], buffers.state_spans([row])):
                buffers.checksum(spans, PromptId(1, tokens), full=False).wait()
            engine.kv.filled(record_of(req))
            engine.kv.verified(record_of(req))
            engine.join(req)

        events = (lambda: engine.reserve(req), verify, lambda: None)
        life = []
        for event in (*events, lambda: engine.release(req, insert=False)):
            life += during(event) + _without(during(engine.step), quiet)
        assert engine.findings == [] and not engine.ledger.is_broken, engine.findings
        return Counted(life, quiet, _without(sweep, quiet), log.forms - warm)


def _without(launches: list[str], quiet: list[str]) -> list[str]:
    for name in quiet:
        launches.remove(name)
    return launches


def run() -> list[Row]:
    counted = {(size, tokens): count(size, tokens) for size in (1, 64) for tokens in _LENGTHS}

    lengths = ", ".join(f"{tokens:,}" for tokens in _LENGTHS)
    lives = [
        at_most(
            f"Launches in a request's life on decode, page size {size}: {lengths} tokens",
            [len(counted[size, tokens].life) for tokens in _LENGTHS],
            30,
        )
        for size in (1, 64)
    ]
    longest = [counted[size, _LENGTHS[-1]] for size in (1, 64)]
    return [
        *lives,
        at_most("The same in a quiet step, page sizes 1 and 64", [len(c.step) for c in longest], 3),
        at_most("More in a sweep, page sizes 1 and 64", [len(c.sweep) for c in longest], 5),
    ]
