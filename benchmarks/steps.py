"""All that the hooks do in one decode step, and the memory that the ledger needs."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.measures import Row, best_of, duration, finish
from benchmarks.pools import LAYERS, PAGE_SIZE, TOKEN_BYTES, Buffers
from kvwatch.core.control import Mode
from kvwatch.detectors.ledger.rank_vote import GroupVote
from kvwatch.engine_hooks.runtime.control_watcher import ModelControl
from kvwatch.engine_hooks.sglang.admission_hooks import AdmissionHooks
from tests.rig import parts
from tests.rig.scheduler import Scheduler

REQUESTS = 64
CONTEXT = 131_072
_STEPS_PER_TURN = 256
_TURNS = 8
# Far enough apart for each sampled word to be a cache line of its own, as in a real page.
_NARROW_PAGE_BYTES = 1024
_INCIDENT_POOL = 2_040_000


def _nothing(*_arguments: object) -> None:
    pass


class Decoding:
    """A full batch on the rig, whose hooks are called around functions that do nothing."""

    def __init__(self, context: int, device: torch.device, **options: object) -> None:
        width = context + 2 * _STEPS_PER_TURN * _TURNS
        pages = REQUESTS * (width // PAGE_SIZE + 1)
        buffers = Buffers(pages, device, _NARROW_PAGE_BYTES, overlaid=True)
        allocator = parts.Allocator(pages, PAGE_SIZE, buffers, device)
        allocator.free_pages = allocator.free_pages[torch.randperm(pages)]
        self.engine = engine = Scheduler(
            allocator, rows=(REQUESTS, width), sharing=False, computes=False, **options
        )
        names = ("pull", "allocate", "launch", "result", "stream")
        self.hooks = [engine.hook(name) for name in names]
        self._worker, self._sampled = engine.model_worker, torch.zeros(REQUESTS, dtype=torch.int64)
        watcher = SimpleNamespace(control=ModelControl(Mode.ENFORCE, disabled=False))
        admission = AdmissionHooks(watcher, None, engine.reporter)
        admission._sent = watcher.control
        engine.rank.dispatcher.add(admission)
        prompt = np.zeros(context, dtype=np.int64)
        # One of them turns a page on every step.
        for number in range(REQUESTS):
            engine.admit(parts.Request(f"r{number}", prompt[: context - number], [0] * 9))
        (self.first_step_s,) = self.steps(1)

    def planned(self, count: int) -> Iterator[SimpleNamespace]:
        """The next steps, each as the scheduler's batch and as the model's inputs."""
        engine, reqs = self.engine, self.engine.running
        rows = torch.tensor([req.kv.req_pool_idx for req in reqs], device=engine.rows.device)
        lengths, tokens = torch.tensor([req.kv.kv_committed_len for req in reqs]), rows * 0
        for _ in range(count):
            places, lengths = lengths.to(rows.device), lengths + 1
            last = engine.rows[rows, places - 1]
            slots = parts.Allocator.alloc_decode(engine.allocator, None, lengths, last)
            engine.rows[rows, places] = slots.int()
            yield SimpleNamespace(
                forward_mode=parts.Mode("decode"),
                reqs=reqs,
                seq_lens_cpu=lengths,
                req_pool_indices=rows,
                seq_lens=places + 1,
                input_ids=tokens,
                positions=places,
                out_cache_loc=slots,
            )

    def launch(self, batch: SimpleNamespace, forward: Callable[[], object] = _nothing) -> object:
        engine, worker, (pull, allocate, launch, _, _) = self.engine, self._worker, self.hooks

        def compute() -> None:
            forward()
            worker.model_runner.sampler.forward(batch.input_ids)

        def run_batch(*_: object) -> object:
            worker.forward_batch_generation(batch, compute)
            return SimpleNamespace(next_token_ids=self._sampled)

        pull(lambda _receiver: [], None)
        allocate(lambda _allocator: batch.out_cache_loc, engine.allocator)
        return launch(run_batch, engine, batch)

    def take_result(self, batch: SimpleNamespace, result: object) -> None:
        *_, take_result, stream = self.hooks
        take_result(_nothing, self.engine, batch, result)
        stream(_nothing, None, batch.reqs)

    def commit(self) -> None:
        for req in self.engine.running:
            req.kv.kv_committed_len += 1
            req.output_ids.append(0)

    def check(self) -> None:
        engine = self.engine
        assert engine.findings == [] and not engine.ledger.is_broken, engine.findings
        assert not any(state.unchecked for state in engine.kv.tracker.states.values())

    def steps(self, count: int) -> list[float]:
        """The seconds that the hooks took in each, with any wait for a GPU's verdict."""
        times = []
        for batch in self.planned(count):
            finish(self.engine.rows.device)
            began = time.perf_counter()
            self.take_result(batch, self.launch(batch))
            times.append(time.perf_counter() - began)
            self.commit()
        self.check()
        return times

    def every_tag(self, context: int) -> float:
        """The plain way: gather the tag of each page of each request, and compare it."""
        rows = self.engine.rows
        tags = torch.zeros(
            self.engine.kv.tracker.table.pages + 1, dtype=torch.int32, device=rows.device
        )
        pages = (rows[:, :context:PAGE_SIZE] // PAGE_SIZE).contiguous().long()
        expected = tags[pages]
        return best_of(30, rows.device, lambda: bool((tags[pages] != expected).any()))[0]


def _on_a_rank(rank: int, store: str, results: "multiprocessing.Queue[float]") -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    ranks = GroupVote(torch.distributed.group.WORLD)
    assert ranks.all_ready(True)
    with torch.no_grad():
        case = Decoding(CONTEXT, torch.device("cpu"), ranks=ranks)
        results.put(np.median([np.mean(case.steps(_STEPS_PER_TURN)) for _ in range(_TURNS)]))


def _with_two_ranks() -> float:
    """The slower rank's time, which includes any wait for the other."""
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(2):
            context.Process(
                target=_on_a_rank, args=(rank, f"{folder}/store", results), daemon=True
            ).start()
        return max(results.get(timeout=300) for _ in range(2))


def _against_tags(measure: str, seconds: float, tags: float) -> Row:
    baseline, saving = f"every page's tag {duration(tags)}", tags / seconds
    return Row(measure, duration(seconds), baseline, f"{saving:.1f}x less", "20x", saving >= 20)


def run(device: torch.device) -> list[Row]:
    short, long = Decoding(CONTEXT, device), Decoding(10 * CONTEXT, device)
    cases = (short, long, Decoding(CONTEXT, device, inputs=False))
    turns = [[case.steps(_STEPS_PER_TURN) for case in cases] for _ in range(_TURNS)]
    # A turn's mean holds its sweeps. The median of the turns leaves out the machine's hiccups.
    step, long_step, lesser = np.median(np.mean(turns, axis=2), axis=0)
    sweep = np.percentile([turn[0] for turn in turns], 98.5)
    tags = short.every_tag(CONTEXT)
    began = time.perf_counter()
    short.engine.release(short.engine.running[0], insert=False)
    finish(device)
    ending = time.perf_counter() - began
    ranks = (
        [_against_tags("The same on two ranks, which vote", _with_two_ranks(), tags)]
        if device.type == "cpu"
        else []
    )
    return [
        _against_tags(
            f"Hooks in one decode step, {REQUESTS} requests of {CONTEXT:,} tokens", step, tags
        ),
        *ranks,
        Row(
            "One rank, without the check of inputs",
            duration(lesser),
            f"every page's tag {duration(tags)}",
            f"{tags / lesser:.1f}x less",
        ),
        Row(
            "One rank, contexts ten times longer",
            duration(long_step),
            duration(step),
            f"{long_step / step:.2f}x",
            "1.2x",
            long_step / step <= 1.2,
        ),
        Row(
            "The one step in 32 that sweeps",
            duration(sweep),
            duration(step),
            f"{sweep / step:.1f}x",
        ),
        Row("Sealing one such request", duration(short.first_step_s / REQUESTS), "", ""),
        Row("Its last check and release", duration(ending), "", ""),
        *(_memory(page_size) for page_size in (PAGE_SIZE, 1)),
    ]


def _memory(page_size: int) -> Row:
    """With every page held by a request, whose own records count too."""
    pages, tokens = _INCIDENT_POOL // page_size, _INCIDENT_POOL // 16
    allocator = parts.Allocator(pages, page_size, parts.Pool(pages, page_size))
    engine = Scheduler(allocator, rows=(16, tokens), sharing=False, computes=False)
    tracker = engine.kv.tracker
    for number in range(16):
        engine.admit(
            parts.Request(f"r{number}", np.zeros(tokens - page_size, dtype=np.int64), [0] * 9)
        )
    bindings = [state.binding for state in tracker.states.values()]
    size = tracker.table.cells.nbytes + tracker.authors.marks.nbytes
    size += sum(b.pages.nbytes + b.generations.nbytes for b in bindings)
    pool = _INCIDENT_POOL * LAYERS * TOKEN_BYTES
    return Row(
        f"Ledger and seals, {_INCIDENT_POOL:,} tokens, page size {page_size}",
        f"{size / 1e6:.1f} MB",
        f"the pool {pool / 1e9:.0f} GB",
        f"{size / pool:.4%}",
        "0.05%",
        size / pool < 0.0005,
    )
