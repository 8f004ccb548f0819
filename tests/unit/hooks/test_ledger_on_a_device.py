"""The hazards of a device that works late, which a CPU hides. See docs/architecture.md."""

import functools
import multiprocessing
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvwatch.core.findings import Kind
from kvwatch.detectors.device import streams
from kvwatch.detectors.device.streams import Bridge
from kvwatch.detectors.ledger import rank_vote
from kvwatch.engine_hooks.sglang import memory
from kvwatch.engine_hooks.sglang.record import record_of
from tests.rig.kernels import interpreted
from tests.rig.parts import Request
from tests.unit.hooks.test_ledger import admit, said, slots_of, start, steps

pytestmark = pytest.mark.usefixtures("without_sglang")


class LateBridge(Bridge):
    """No result is ready until someone waits for it. It logs each wait."""

    def __init__(self):
        self.log = []

    def fetch(self, value):
        log = self.log

        class Pending:
            def result(self):
                log.append("wait")
                return value.numpy().item()

        return Pending()

    def mark(self):
        return self.fetch(torch.tensor(0))


@pytest.fixture
def bridge(monkeypatch):
    bridge = LateBridge()
    monkeypatch.setattr(streams, "bridge_to", lambda _device: bridge)
    return bridge


@pytest.fixture
def kernels():
    with interpreted():
        yield


class ReadsOfTheDevice(TorchFunctionMode):
    """Notes each call of the hooks' that would make a host wait for its GPU."""

    _WAITING = frozenset(
        [
            "item",
            "tolist",
            "cpu",
            "numpy",
            "nonzero",
            "unique",
            "masked_select",
            "__bool__",
            "__int__",
            "__index__",
        ]
    )

    def __init__(self):
        super().__init__()
        self.calls, self.found = 0, []

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        caller = sys._getframe(1)
        module = caller.f_globals["__name__"]
        if module.startswith("kvwatch."):
            self.calls += 1
            index = args[1] if function.__name__ in ("__getitem__", "__setitem__") else None
            masks = isinstance(index, torch.Tensor) and index.dtype == torch.bool
            if masks or function.__name__ in self._WAITING:
                self.found.append((caller.f_code.co_name, function.__name__))
        return function(*args, **kwargs or {})


def test_healthy_traffic_reads_nothing_from_the_device_and_a_diagnosis_does(bridge, kernels):
    engine = start(overlap=True, computes=False, scrub=True)

    with ReadsOfTheDevice() as healthy:
        for rid in ("alice", "again", "bob"):
            victim = admit(engine, rid, answer=8)
            steps(engine, 5)
            engine.kv.seals._steps = 31
    with ReadsOfTheDevice() as faulty:
        engine.allocator.free(slots_of(engine, victim, 0))
        steps(engine, 3)

    # The batch's lengths, and what has been copied by the time of the result, are on the host.
    on_host = {("_launch", "tolist"), ("due", "tolist"), ("read", "numpy"), ("copy", "numpy")}
    assert healthy.calls > 100
    assert set(healthy.found) == on_host
    assert ("__init__", "cpu") in faulty.found


def test_the_verdict_is_awaited_only_where_the_engine_awaits_its_own_result(bridge):
    engine = start(overlap=True, computes=False)
    for name in ("launch", "result", "release"):
        hook = engine.hooks[name]

        def logged(*arguments, name=name, hook=hook):
            bridge.log.append(name)
            return hook(*arguments)

        engine.hooks[name] = logged

    for rid in ("alice", "again", "bob"):
        admit(engine, rid, answer=20)
        steps(engine, 5)

    before_a_wait = {a for a, b in zip(bridge.log, bridge.log[1:], strict=False) if b == "wait"}
    assert before_a_wait - {"wait"} == {"result"}


def test_a_verdict_on_a_later_step_is_not_awaited(bridge):
    engine = start(overlap=True, computes=False)

    admit(engine, "first")
    assert bridge.log == []
    admit(engine, "second")
    assert set(bridge.log) == {"wait"}


@pytest.mark.parametrize("scrub", [False, True])
def test_no_page_is_offered_to_prefill_while_a_last_check_or_a_scrub_is_queued(bridge, scrub):
    engine = start(sharing=False, scrub=scrub, checksum="off" if scrub else "sampled")
    engine.kv.tracker.bridge.mark = lambda: Logged(len(released))
    offer = functools.partial(engine.hook("offer"), lambda _receiver: None)
    released, waited, req = [], [], Request("offered", [2] * 9)

    class Logged(int):
        def result(self):
            waited.append(int(self))
            return 0

    for rid in ("before", "after"):
        released.append(rid)
        admit(engine, rid, answer=2)
        if rid == "before":
            engine.reserve(req)
    waited.clear()

    # Only what came before its reservation can concern its pages.
    offer(SimpleNamespace(bootstrap_room=req.bootstrap_room))
    offer(SimpleNamespace(bootstrap_room="unknown"))
    assert waited == [1, 2]


def test_a_scrub_is_ordered_behind_the_forward_pass_in_flight(monkeypatch):
    seen = []
    monkeypatch.setattr(
        memory,
        "wait_for_forward",
        lambda e: seen.append(e.allocator.get_kvcache().layers.any()),
    )
    engine = start(sharing=False, scrub=True)

    admit(engine, "ended", answer=2)

    assert seen == [True]
    assert not engine.allocator.get_kvcache().layers.any()


def test_a_page_is_not_sealed_while_a_step_in_flight_may_still_be_writing_it():
    engine = start(overlap=True)
    layers, forward, late = engine.allocator.get_kvcache().layers, engine._forward, []

    def forward_a_step_late(*arguments):
        """The write of step N lands only once step N + 1 has been enqueued."""
        for slots, values in late:
            layers[:, slots] = values
        before = layers.clone()
        forward(*arguments)
        slots = (layers != before).any(dim=0).nonzero().flatten()
        late[:] = [(slots, layers[:, slots])]
        layers.copy_(before)
        return False

    engine._forward = forward_a_step_late
    admit(engine, "long", prompt=16)
    steps(engine, 150)

    assert said(engine) == []
    assert engine.kv.tracker.states[record_of(engine.running[0])].sealed_pages > 30


def test_bytes_of_an_unverified_handoff_may_land_after_its_first_step():
    engine = start(sharing=False)
    req = admit(engine, "handed")
    engine.kv.filled(record_of(req), is_settled=False)
    engine.step()

    engine.allocator.get_kvcache().layers[0, slots_of(engine, req, 0)] = 99
    steps(engine, 64)

    assert said(engine) == []


def test_a_transfer_worker_sees_a_page_that_was_freed_after_the_last_step():
    engine = start(role="prefill")
    sound, spoilt = admit(engine, "sound"), admit(engine, "victim")

    engine.allocator.free(slots_of(engine, spoilt, 1))

    assert engine.kv.fault_after_sending(record_of(sound)) is None
    assert engine.kv.fault_after_sending(record_of(spoilt)) is Kind.FOREIGN_PAGE
    engine.release(sound, insert=False)
    assert engine.kv.fault_after_sending(record_of(sound)) is None


def _rank(rank, store_path, readiness, results):
    store = torch.distributed.FileStore(store_path, 3)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=3)
    ranks = rank_vote.GroupVote(torch.distributed.group.WORLD)
    rank_vote._LEADER_WAITS /= 120
    outcomes = [ranks.all_ready(ready[rank]) for ready in readiness]
    assert (ranks._groups[0]._flag is not None) is rank_vote._SHARED_MEMORY.exists()
    engine = start(ranks=ranks, overlap=True)
    victim, bystander = admit(engine, "victim"), admit(engine, "bystander", answer=12)
    steps(engine, 3)
    if rank == 2:
        engine.allocator.free(slots_of(engine, victim, 1))
    steps(engine, 12)
    if rank != 1:  # as if it had no plugin
        outcomes.append(ranks.all_ready(True))
    results.put(
        (rank, outcomes, victim.finished_len, bystander.finished_reason, len(engine.findings))
    )
    torch.distributed.barrier()


@pytest.mark.parametrize("one_host", [True, False])
def test_a_fault_on_one_rank_ends_the_request_on_the_same_step_on_all(
    tmp_path, monkeypatch, one_host
):
    monkeypatch.setattr(rank_vote, "_SHARED_MEMORY", tmp_path if one_host else tmp_path / "absent")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context, readiness = multiprocessing.get_context("fork"), [[True] * 3, [True, True, False]]
    results = context.Queue()
    arguments = (str(tmp_path / "store"), readiness, results)
    ranks = [context.Process(target=_rank, args=(rank, *arguments)) for rank in range(3)]
    try:
        for process in ranks:
            process.start()
        reported = sorted(results.get(timeout=60) for _ in ranks)
    finally:
        for process in ranks:
            process.kill()
            process.join()

    assert not list(tmp_path.glob("kvwatch-*"))
    assert reported == [
        (0, [True, False, False], 4, "length", 0),
        (1, [True, False], 4, "length", 0),
        (2, [True, False, False], 4, "length", 1),
    ]
