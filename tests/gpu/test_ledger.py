"""The ledger on a real GPU. Needs torch with CUDA and Triton, and no SGLang."""

import contextlib

import pytest
import torch

from tests.rig.parts import Allocator, Pool, Request
from tests.rig.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("without_sglang")
PAGES, SIZE, DEVICE = 200, 4, "cuda:0"
# About two seconds of one GPU thread.
_LONG_KERNEL_CYCLES = 3 * 10**9


def start(**options):
    allocator = Allocator(PAGES, SIZE, Pool(PAGES, SIZE, DEVICE), DEVICE)
    return Scheduler(allocator, rows=(8, 256), **options)


def admit(engine, rid, answer=100):
    engine.admit(req := Request(rid, [ord(rid[0])] * 10, [7] * answer))
    return req


@contextlib.contextmanager
def synchronising_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("scrub", [False, True])
def test_healthy_traffic_adds_no_synchronisation(scrub):
    engine = start(overlap=True, computes=False, scrub=scrub)

    with synchronising_is_an_error():
        for rid in ("alice", "again", "bob"):
            admit(engine, rid, answer=40)
            for _ in range(30):
                engine.step()

    # An error inside a hook is caught, and would show here.
    assert engine.findings == []


def test_launching_returns_while_the_device_is_busy():
    """This also catches a wait on an event, which torch's own check lets pass."""
    engine = start(overlap=1000, computes=False)
    admit(engine, "warm")
    for _ in range(40):
        engine.step()
    engine.drain()

    torch.cuda._sleep(_LONG_KERNEL_CYCLES)
    busy = torch.cuda.current_stream().record_event()
    admit(engine, "cold")
    for _ in range(33):
        engine.step()

    assert not busy.query()


@pytest.mark.parametrize("kind", ["foreign_page", "late_write"])
def test_a_fault_fails_its_victim_alone(kind):
    engine = start(overlap=True)
    victim, bystander = admit(engine, "victim"), admit(engine, "bystander")
    for _ in range(40):
        engine.step()
    slots = engine.rows[victim.kv.req_pool_idx, SIZE : 2 * SIZE].long()

    if kind == "foreign_page":
        engine.allocator.free(slots)
    else:
        engine.allocator.get_kvcache().layers[0, slots] = 99
    while engine.running:
        engine.step()

    assert [(f.kind, f.request_id, f.blocked) for f in engine.findings] == [(kind, "victim", True)]
    assert bystander.finished_reason == "length"
