"""Runs in each worker, and answers the engine core. It judges nothing, and never raises."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kvwatch.core.reports import Check
from kvwatch.detectors.device import streams
from kvwatch.detectors.device.block_passes import BlockPass, Reading
from kvwatch.detectors.device.block_readers import BlockReader, reader_for
from kvwatch.detectors.device.buffers import PagedBuffers, Region
from kvwatch.detectors.device.digest import Digester
from kvwatch.detectors.handoff.buffers import layout_of
from kvwatch.detectors.interface import Int64s
from kvwatch.engine_hooks.runtime import patching
from kvwatch.engine_hooks.runtime.reporter import place_of
from kvwatch.engine_hooks.vllm import nixl
from kvwatch.support.coverage import UNKNOWN_POOL

# The name under which a worker's `Answers.answer` can be called.
METHOD = "kvwatch_answer"
# More passes than an engine has in flight.
_KEPT_PASSES = 4


@dataclass
class Reply:
    """Its arrays are good once it has left the worker."""

    error: str | None = None
    # Of `open`: why this worker cannot serve a check, and how it holds its bytes.
    obstacles: dict[Check, str] = field(default_factory=dict)
    layout: int = 0
    # Of the last pass: its number, its requests in their order, its tokens, and its inputs.
    number: int = 0
    request_ids: Sequence[str] = ()
    tokens: int = 0
    inputs: Int64s | None = None
    # One array for each list of pages that was asked about.
    arrays: list[Int64s] = field(default_factory=list)
    # Of the peers that were asked about. None for one that signs nothing.
    keys: list[bytes | None] = field(default_factory=list, repr=False)


def install(worker: Any) -> None:
    setattr(worker, METHOD, Answers(worker.model_runner).answer)


@functools.cache
def _later() -> Any:
    """vLLM waits for one of these on the thread that waits for a step's result, in that order."""
    from vllm.v1.outputs import AsyncModelRunnerOutput

    class Later(AsyncModelRunnerOutput):  # type: ignore[misc]
        def __init__(self, reply: Reply, copied: streams.Pending) -> None:
            self._reply, self._copied = reply, copied

        def get_output(self) -> Reply:
            try:
                self._copied.result()
            except Exception as error:
                return Reply(error=place_of(error))
            return self._reply

        def get_kv_connector_output(self) -> None:
            return None

    return Later


class Answers:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._bridge = streams.Bridge()
        self._reader: BlockReader | None = None
        self._digester: Digester | None = None
        self._peers: nixl.PeerKeys | None = None
        self._size = 0
        self._last = Reply()
        self._numbers = itertools.count(1)
        # A kernel writes to their memory, whether or not the core asks for them.
        self._readings = collections.deque[tuple[int, Reading]](maxlen=_KEPT_PASSES)

    def answer(self, question: str, *arguments: Any) -> Any:
        try:
            with torch.inference_mode():
                reply = getattr(self, question)(*arguments)
            copied = self._bridge.mark()
            return reply if copied is streams.DONE else _later()(reply, copied)
        except Exception as error:
            return Reply(error=place_of(error))

    def open(self, checks: list[Check], blocks: int, size: int) -> Reply:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        runner, reply, self._size = self._runner, Reply(), size
        if not isinstance(runner, GPUModelRunner):
            return Reply(obstacles=dict.fromkeys(checks, "unknown_model_runner"))
        self._bridge = streams.bridge_to(runner.device)
        tables = runner.block_tables
        if tables.has_sliding_window_groups or not all(tables._slot_mapping_enabled):
            reply.obstacles[Check.INPUTS] = UNKNOWN_POOL
        elif Check.INPUTS in checks:
            self._reader = reader_for(_example(runner), size, self._bridge)
            patching.wrap(runner, "prepare_attn", self._prepare)
        if Check.LENGTH in checks:
            self._peers = nixl.PeerKeys()
        if hashed := [check for check in (Check.SEALS, Check.CHECKSUM) if check in checks]:
            if (buffers := _buffers(runner, blocks, size)) is None:
                reply.obstacles |= dict.fromkeys(hashed, UNKNOWN_POOL)
                return reply
            self._digester = Digester(buffers, tokens=size)
            self._digester.warm_up()
            self.sums([(np.zeros(1, dtype=np.int64), sample) for sample in (0, None)], [])
            shapes = [(str(c.dtype), c.shape[1:], c.stride()[1:]) for c in runner.kv_caches]
            reply.layout = layout_of(runner.device.type, size, buffers.shape, shapes)
        return reply

    def step(self, sealed: Int64s) -> Reply:
        """The pass since the last such question, and the seals that these pages would get."""
        reply, self._last = self._last, Reply()
        if len(sealed):
            reply.arrays = [self._digests(sealed, Digester.seals)]
        return reply

    def sums(self, spans: list[tuple[Int64s, int | None]], peers: list[str]) -> Reply:
        """Each span is a handoff's pages, and which words of them to read."""
        arrays = [self._digests(p, functools.partial(Digester.each, sample=s)) for p, s in spans]
        keys = [self._peers.key_of(peer) if self._peers else None for peer in peers]
        return Reply(
            arrays=arrays, keys=keys, error=self._peers.take_error() if self._peers else None
        )

    def entries(self, number: int, place: int) -> Reply:
        """The pages that a pass has read for one request."""
        table = next((entries for kept, (_, entries) in self._readings if kept == number), None)
        return Reply(arrays=[] if table is None else [self._download(table[place].long())])

    def _prepare(self, prepare: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """It is called on the stream of the pass, and outside any graph."""
        prepared = prepare(batch, *args, **kwargs)
        try:
            self._last = self._read(batch, *prepared)
        except Exception as error:
            self._last = Reply(error=place_of(error))
        return prepared

    def _read(self, batch: Any, tables: Sequence[torch.Tensor], slots: torch.Tensor) -> Reply:
        assert self._reader
        given = BlockPass(
            rows=batch.num_reqs,
            tokens=batch.num_tokens,
            width=-(-max(batch.seq_lens_cpu_upper_bound.tolist()) // self._size),
            table=tables[0],
            lengths=batch.seq_lens,
            starts=batch.query_start_loc,
            token_ids=batch.input_ids,
            positions=batch.positions,
            slots=slots[0],
        )
        number, reading = next(self._numbers), self._reader.read(given)
        self._readings.append((number, reading))
        return Reply(
            number=number, request_ids=batch.req_ids, tokens=given.tokens, inputs=reading[0]
        )

    def _digests(self, pages: Int64s, how: Callable[..., torch.Tensor]) -> Int64s:
        assert self._digester
        ids = self._bridge.upload(self._digester.buffers.bounded(pages))
        return self._download(how(self._digester, ids))

    def _download(self, values: torch.Tensor) -> Int64s:
        copied: Int64s = self._bridge.download(values)[0].numpy()
        return copied


def _example(runner: Any) -> BlockPass:
    """A pass of one token, in the buffers that all passes use."""
    buffers, (table,) = runner.input_buffers, runner.block_tables.input_block_tables
    return BlockPass(
        rows=1,
        tokens=1,
        width=1,
        table=table,
        lengths=buffers.seq_lens,
        starts=buffers.query_start_loc,
        token_ids=buffers.input_ids,
        positions=buffers.positions,
        slots=runner.block_tables.slot_mappings[0, :1],
    )


def _buffers(runner: Any, blocks: int, size: int) -> PagedBuffers | None:
    """None unless each layer has each block in one piece, and one block after another."""
    (kernel_size,) = runner.kernel_block_sizes
    pieces, regions = size // kernel_size, {}
    for cache in runner.kv_caches:
        spanned = 1 + sum(
            (n - 1) * step for n, step in zip(cache.shape[1:], cache.stride()[1:], strict=True)
        )
        if cache.dim() < 3 or len(cache) < blocks * pieces:
            return None
        if not spanned == cache[0].numel() == cache.stride(0):
            return None
        page_bytes = spanned * pieces * cache.element_size()
        # Layers may share one.
        regions[cache.data_ptr()] = Region(cache.data_ptr(), blocks * page_bytes, page_bytes)
    return PagedBuffers([*regions.values()], runner.kv_caches[0].device) if regions else None
