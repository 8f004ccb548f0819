"""The ledger on a real GPU. Needs torch with CUDA and Triton, and neither SGLang nor pytest."""

import sys
import unittest

import torch

from benchmarks.pools import Buffers
from kvwatch.engine_hooks.sglang.record import record_of
from tests.gpu.waits import LONG_KERNEL_CYCLES, synchronising_is_an_error
from tests.rig.parts import Allocator, Pool, Request
from tests.rig.scheduler import Scheduler
from tests.rig.sglang_modules import SGLANG_MODULES

PAGES, SIZE, DEVICE = 200, 4, "cuda:0"


def start(device=DEVICE, **options):
    allocator = Allocator(PAGES, SIZE, Pool(PAGES, SIZE, device), device)
    return Scheduler(allocator, rows=(8, 256), overlap=options.pop("overlap", True), **options)


def admit(engine, rid, answer=100):
    engine.admit(req := Request(rid, [ord(rid[0])] * 10, [7] * answer))
    return req


def steps(engine, count):
    for _ in range(count):
        engine.step()


def traffic(engine):
    for rid in ("alice", "again", "bob"):
        admit(engine, rid, answer=40)
        steps(engine, 30)


def said(engine):
    return [(finding.kind, finding.request_id, finding.blocked) for finding in engine.findings]


def free_a_page(engine, slots):
    engine.allocator.free(slots)


def overwrite(engine, slots):
    engine.allocator.get_kvcache().layers[:, slots] = 99


def swap_a_position(engine, _slots):
    engine.spoil_inputs = lambda given: given.positions[:1].sub_(int(len(given.positions) > 1))


class Ledger(unittest.TestCase):
    def setUp(self):
        sys.modules.update(SGLANG_MODULES)

    def test_the_gpu_and_the_cpu_leave_the_same_table(self):
        engines = [start(device, sweep_pages=PAGES) for device in (DEVICE, "cpu")]

        for engine in engines:
            traffic(engine)

        on_gpu, on_cpu = (engine.kv.tracker for engine in engines)
        assert torch.equal(on_gpu.table.cells.cpu(), on_cpu.table.cells)
        assert torch.equal(on_gpu.authors.marks.cpu(), on_cpu.authors.marks)
        assert said(engines[0]) == []

    def test_no_step_synchronises(self):
        for scrub in (False, True):
            engine = start(computes=False, scrub=scrub)

            with synchronising_is_an_error():
                traffic(engine)

            # An error inside a hook is caught, and would show here.
            assert said(engine) == [] and not engine.ledger.is_broken

    def test_launching_returns_while_the_device_is_busy(self):
        """This also catches a wait on an event, which torch's own check lets pass."""
        engine = start(overlap=1000, computes=False)
        admit(engine, "warm")
        steps(engine, 40)
        engine.drain()

        torch.cuda._sleep(LONG_KERNEL_CYCLES)
        busy = torch.cuda.current_stream().record_event()
        admit(engine, "cold")
        steps(engine, 33)

        assert not busy.query()
        engine.drain()

    def test_a_fault_fails_its_victim_alone(self):
        faults = {free_a_page: "foreign_page", overwrite: "late_write"}
        for strike, kind in (faults | {swap_a_position: "request_mismatch"}).items():
            with self.subTest(kind):
                engine = start()
                victim, bystander = admit(engine, "victim"), admit(engine, "bystander")
                steps(engine, 40)

                strike(engine, engine.rows[victim.kv.req_pool_idx, SIZE : 2 * SIZE].long())
                steps(engine, 100)

                assert said(engine) == [(kind, "victim", True)]
                assert bystander.finished_reason == "length"

    def test_a_write_by_an_abandoned_transfer_lets_no_token_out(self):
        engine, aborted = start(sharing=False), Request("aborted", [3] * 40)
        engine.reserve(aborted)
        pages = (engine.rows[aborted.kv.req_pool_idx, :40:SIZE] // SIZE).tolist()
        engine.release(aborted, insert=False)
        engine.kv.abandoned(record_of(aborted), pages)
        engine.receive(victim := Request("victim", [1] * 10, [7] * 60))
        steps(engine, 4)
        assert said(engine) == []

        overwrite(engine, engine.rows[victim.kv.req_pool_idx, :SIZE].long())
        steps(engine, 3)

        assert (said(engine), engine.served_wrongly) == ([("late_write", "victim", True)], set())

    def test_sweeps_that_seal_pages_of_many_buffers_raise_nothing(self):
        """Each sweep names the pages that it seals a second time."""
        pool = Buffers(PAGES, torch.device(DEVICE), page_bytes=1024)
        allocator = Allocator(PAGES, SIZE, pool, DEVICE)
        engine = Scheduler(allocator, rows=(8, 256), sharing=False, computes=False, overlap=True)

        for _ in range(20):
            for rid in ("alice", "bob", "carol"):
                admit(engine, rid)
            steps(engine, 110)

        assert said(engine) == []

    def test_a_graph_replays_beside_the_hooks(self):
        engine, replays = start(graphs=True), torch.zeros(1, device=DEVICE)
        runner, graph = (
            engine.tp_worker.model_runner.decode_cuda_graph_runner,
            torch.cuda.CUDAGraph(),
        )
        admit(engine, "victim")
        with torch.cuda.graph(graph):
            replays += 1
        runner.spoil = lambda _buffers: graph.replay()
        steps(engine, 40)
        assert (said(engine), int(replays)) == ([], 40)

        runner.spoil = lambda buffers: buffers.input_ids[:1].fill_(99)
        steps(engine, 2)

        assert said(engine) == [("request_mismatch", "victim", True)]
