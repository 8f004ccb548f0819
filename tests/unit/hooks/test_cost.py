"""What a rank says of its own cost, its pool's use and its GPU."""

from types import SimpleNamespace

import torch

from kvwatch.core.control import Mode
from kvwatch.engine_hooks.runtime.hooks import HANDLED, HookTimer
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.sglang import facts, memory
from tests.unit import samples


def test_only_our_own_time_is_counted_and_only_in_one_second_of_ten(clock, guard):
    reads, errors = [], []
    timer = HookTimer(lambda: reads.append(1) or clock.now)

    def taking(seconds):
        def work(*_):
            clock.now += seconds

        return work

    step = guard(errors.append, taking(1 / 64), taking(1 / 64), timer)
    for _ in range(20):
        timer.tick()
        for _ in range(4):
            step(taking(7 / 32))

    assert (timer.totals, errors) == (({"step": 2 / 8}, 2), [])
    reads.clear()
    step(taking(1))
    assert reads == []


def test_a_timed_hook_keeps_its_result_and_its_errors_stay_ours(guard):
    timer, errors = HookTimer(), []
    hook = guard(errors.append, lambda skip: skip and HANDLED, lambda *_: 1 / 0, timer)

    timer.tick()

    assert [hook(lambda _: "ran", skip) for skip in (True, False)] == [None, "ran"]
    assert list(map(type, errors)) == [ZeroDivisionError]


def test_the_pools_use_is_read_with_each_report_and_a_failure_only_drops_it(folder):
    allocator = type("TokenToKVPoolAllocator", (), {"size": 100, "available_size": lambda _: 30})()
    reporter = Reporter(folder, Mode.ENFORCE)
    reporter.facts = samples.facts()
    reporter.probes["used"] = memory.usage_probe(
        SimpleNamespace(token_to_kv_pool_allocator=allocator)
    )

    reporter.flush()
    assert reporter.snapshot().gauges == {"used": 70}
    allocator.size = None
    reporter.flush()

    assert (reporter.snapshot().gauges, list(folder.spool.iterdir())) == ({}, [])
    assert memory.usage_probe(SimpleNamespace(token_to_kv_pool_allocator=object())) is None


def test_a_rank_names_its_gpu_as_nvml_does(monkeypatch):
    def on(device):
        rows = SimpleNamespace(device=torch.device(device))
        return facts.gpu_uuid(SimpleNamespace(req_to_token_pool=SimpleNamespace(req_to_token=rows)))

    properties = {torch.device("cuda:3"): SimpleNamespace(uuid="0a-1b")}
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)

    assert [on("cuda:3"), on("cuda:0"), on("cpu")] == ["GPU-0a-1b", None, None]
