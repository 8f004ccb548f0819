"""Runs in the lab's vLLM environment, for `vllm_hooks`: MODEL counts, or MODEL step RANKS."""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from kvwatch_lab_vllm import embedded
from vllm import SamplingParams
from vllm.v1.outputs import KVConnectorOutput

from benchmarks.measures import Row, at_most, best_of, duration
from kvwatch.core.reports import ACTIVE, Check
from kvwatch.detectors.device import streams
from kvwatch.detectors.ledger.seals import SWEEP_EVERY_STEPS
from kvwatch.engine_hooks.runtime import patching
from kvwatch.engine_hooks.runtime.hooks import Dispatcher
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.vllm import worker
from kvwatch.engine_hooks.vllm.core import Core
from kvwatch.engine_hooks.vllm.handoff_hooks import ReceiveHooks, SendHooks
from kvwatch.engine_hooks.vllm.ledger_hooks import LedgerHooks
from kvwatch.engine_hooks.vllm.workers import Workers
from tests.rig import kernels

_PAGE_SIZE, _VOCABULARY, _HIDDEN = 64, 1024, 64
_LENGTHS = (8192, 131_072, 1_048_576)
_REQUESTS, _CONTEXT, _STEPS_PER_TURN, _TURNS = 64, 131_072, 128, 7
_ANSWER_TOKENS = 2048


class Engine:
    """The scheduler, the block pool and the runner are vLLM's. The model has one narrow layer."""

    def __init__(self, model: str, requests: int, context: int, ranks: int = 1) -> None:
        longest = context + _ANSWER_TOKENS
        shape = {"num_hidden_layers": 1, "vocab_size": _VOCABULARY}
        self.front = embedded.engine(
            model,
            block_size=_PAGE_SIZE,
            max_model_len=longest,
            max_num_seqs=requests,
            max_num_batched_tokens=65_536,
            num_gpu_blocks_override=requests * (longest // _PAGE_SIZE + 1),
            kv_cache_memory_bytes=512 * requests * longest // ranks,
            tensor_parallel_size=ranks,
            hf_overrides=shape | {"max_position_embeddings": longest},
        ).llm_engine
        self.core, settings = embedded.idle_core(self.front), Settings.from_environment()
        self.core.model_executor.collective_rpc(_compute_nothing)
        self.reporter = Reporter(settings.folder, settings.mode)
        self.hooks = Core(self.core, f"benchmark:{os.getpid()}", settings, self.reporter)
        self._rng, self._spool = np.random.default_rng(0), settings.folder.spool

    def add(self, name: str, tokens: int, answer: int = _ANSWER_TOKENS) -> Any:
        prompt = {"prompt_token_ids": self._rng.integers(_VOCABULARY, size=tokens).tolist()}
        greedy = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True)
        self.front.add_request(name, prompt, greedy)
        return [*self.core.scheduler.requests.values()][-1]

    @functools.cached_property
    def ledger(self) -> LedgerHooks:
        (part,) = (p for p in self.hooks._dispatcher._parts if isinstance(p, LedgerHooks))
        return part

    def check(self) -> None:
        self.reporter.flush()
        assert not [*self._spool.glob("*.json")], "the hooks found something, or failed"
        assert not any(view.unchecked for view in self.ledger.views.values())
        assert {self.reporter.coverage[name] for name in ("inputs", "seals")} == {ACTIVE}


def _compute_nothing(rank: Any) -> None:
    rank.model_runner.model.forward = lambda input_ids, **_: torch.zeros(len(input_ids), _HIDDEN)


def _clocked(spent: list[float], hooked: Callable[..., Any]) -> Callable[..., Any]:
    """Adds up the CPU time that `hooked` takes around the function that it is given."""

    def charge(sign: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            spent[0] += sign * (time.thread_time() - began)

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return charge(1, hooked, functools.partial(charge, -1, original), *args, **kwargs)

    return call


def _clock_reading(rank: Any) -> None:
    rank.reading, prepare = [0.0], worker.Answers._prepare
    worker.Answers._prepare = lambda own, *given: _clocked(rank.reading, prepare.__get__(own))(
        *given
    )


def _clock_answers(rank: Any) -> None:
    """That leaves out a worker's side of the call between processes."""
    rank.answering, answer = [0.0], getattr(rank, worker.METHOD)
    clocked = _clocked(rank.answering, lambda _nothing, *given: answer(*given))
    setattr(rank, worker.METHOD, functools.partial(clocked, None))


def step(model: str, ranks: str) -> list[Row]:
    engine, in_core = Engine(model, _REQUESTS, _CONTEXT, int(ranks)), [0.0]
    on_ranks = engine.core.model_executor.collective_rpc
    on_ranks(_clock_reading)
    patching.wrap(Dispatcher, "wrapper", lambda make, *given: _clocked(in_core, make(*given)))
    engine.hooks.start()
    on_ranks(_clock_answers)
    # One of them turns a page on most steps.
    requests = [engine.add(f"r{number}", _CONTEXT - number) for number in range(_REQUESTS)]
    while min(request.num_output_tokens for request in requests) < 2 * SWEEP_EVERY_STEPS:
        engine.front.step()

    totals = []
    for _ in range(1 + _TURNS):
        spent = np.array(on_ranks(lambda rank: rank.reading + rank.answering))
        # A lone worker answers inside the core's hooks.
        totals.append([in_core[0] - spent[0, 1] * (len(spent) == 1), *spent.sum(1)])
        for _ in range(_STEPS_PER_TURN):
            engine.front.step()
    assert len(engine.core.scheduler.running) == _REQUESTS
    engine.check()
    core, *workers = np.median(np.diff(totals, axis=0), axis=0) / _STEPS_PER_TURN

    table = engine.ledger.kv.tracker.spec.slots[1:, : _CONTEXT // _PAGE_SIZE].long()
    tags = torch.zeros(int(table.max()) + 1, dtype=torch.int32)
    pages = torch.randperm(len(tags))[table]  # as in a pool that has been in use
    expected = tags[pages]
    (plain,) = best_of(30, tags.device, lambda: bool((tags[pages] != expected).any()))
    saving = plain / (core + max(workers))
    return [
        Row(
            f"One decode step, {_REQUESTS} requests of {_CONTEXT:,} tokens; ranks: {ranks};"
            f" swept pages a step: {engine.ledger.kv.seals._sweep_pages // SWEEP_EVERY_STEPS}",
            f"{duration(core)} in the core, {duration(max(workers))} in a worker",
            f"every page's tag {duration(plain)}",
            f"{saving:.1f}x less",
            "20x",
            bool(saving >= 20),
        )
    ]


def _hand_over(engine: Engine, request: Any, during: Callable[..., list[str]]) -> list[int]:
    """To the same engine. Gives prefill's hashings, and decode's launches and added passes."""
    scheduler, reporter, name = engine.core.scheduler, engine.reporter, request.request_id
    reporter.coverage[Check.CHECKSUM.value] = ACTIVE
    workers = Workers(engine.core.model_executor, engine.hooks._lose, reporter)
    workers.layout, request.kv_transfer_params = 1, {"do_remote_decode": True}
    sender = SendHooks(scheduler, workers, reporter, full=False)
    (block_ids,) = scheduler.kv_cache_manager.get_block_ids(name)
    parameters = {"do_remote_prefill": True, "remote_block_ids": [block_ids]}

    def send() -> None:
        sender.after_schedule(SimpleNamespace(scheduled_new_reqs=[SimpleNamespace(req_id=name)]))
        sender.after_sample()
        sender.after_hand_off((True, parameters), request)

    hashings, request.kv_transfer_params = during(send).count("_digests"), parameters
    receiver, held = ReceiveHooks(scheduler, workers, None, reporter), []

    def receive() -> None:
        receiver.after_reserve(None, request, None, request.num_computed_tokens)
        for loaded in ({name}, set(), set(), set()):
            output = SimpleNamespace(kv_connector_output=KVConnectorOutput(finished_recving=loaded))
            told = receiver.before_result(None, output).call(lambda _, output: output)
            if name in told.kv_connector_output.finished_recving:
                return
            held.append(name)

    launches = during(receive)
    assert "_digests" in launches
    request.kv_transfer_params = None
    return [hashings, len(launches), len(held)]


def counts(model: str) -> list[Row]:
    """The worker takes a GPU's path. The core's ledger is on the host there too."""
    engine, stack = Engine(model, 2, _LENGTHS[-1]), contextlib.ExitStack()
    stack.enter_context(mock.patch.object(kernels.modules()[0], "TILE_WORDS", 1 << 17))
    log, launched = stack.enter_context(kernels.interpreted()), []

    def on_device(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        log.launches.clear()
        with mock.patch.object(streams, "has_kernels", lambda _: True), kernels.TorchLaunches(log):
            result = call(*args, **kwargs)
        launched.extend(log.launches)
        return result

    def during(work: Callable[[], object]) -> list[str]:
        launched.clear()
        work()
        return list(launched)

    for name in ("answer", "_read"):
        patching.wrap(worker.Answers, name, on_device)
    stack.enter_context(mock.patch.object(streams, "has_kernels", lambda _: False))
    engine.hooks.start()
    warm, seals = set(log.forms), engine.ledger.kv.seals
    engine.add("running", 2 * _PAGE_SIZE)
    seals._steps = SWEEP_EVERY_STEPS - 6
    *_, sweep, quiet = (during(engine.front.step) for _ in range(7))

    def unswept_step() -> int:
        seals._steps = 0
        return len(during(engine.front.step)) - len(quiet)

    lives, handoffs = [], []
    for tokens in _LENGTHS:
        request, life = engine.add(f"of-{tokens}", tokens, answer=6), 0
        while not request.num_output_tokens:
            life += unswept_step()
        handoffs.append(_hand_over(engine, request, during))
        lives.append(life + handoffs[-1][1] + sum(unswept_step() for _ in range(10)))
        assert request.is_finished()
    engine.check()
    assert log.forms == warm, "a kernel was loaded after warm-up"
    hashings, _, passes = np.transpose(handoffs).tolist()
    assert min(hashings), "prefill has hashed nothing"

    lengths = ", ".join(f"{tokens:,}" for tokens in _LENGTHS)
    return [
        at_most(f"Launches in a request's life on decode: {lengths} tokens", lives, 30),
        at_most("The same in a quiet step", [len(quiet)], 3),
        at_most("More in a sweep", [len(sweep) - len(quiet)], 5),
        at_most("Added passes, if the digest is ready", passes, 0),
        at_most("Times that prefill hashes a page for one handoff", hashings, 1),
    ]


if __name__ == "__main__":
    _model, _part, *_more = sys.argv[1:]
    _rows = {"counts": counts, "step": step}[_part](_model, *_more)
    print("ROWS", json.dumps([dataclasses.astuple(row) for row in _rows]))
