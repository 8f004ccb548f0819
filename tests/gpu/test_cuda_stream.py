"""The hooks' device code on a real GPU. Needs torch with CUDA, and no SGLang."""

import time

import pytest
import torch

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device import streams
from kvwatch.detectors.device.streams import CudaStream
from tests.unit.hooks.devices import Memory

PROMPT = PromptId(0x12345678, 20)
USED = [9, 3, 40, 41, 63]


def on_gpu(page_bytes=(64, 64, 48)):
    memory = Memory(page_bytes, stream=CudaStream(torch.device("cuda:0")), device="cuda:0")
    torch.cuda.synchronize()
    memory.buffers.warm_up()
    return memory


def start(memory, full):
    return memory.buffers.checksum([memory.buffers.kv_span(USED)], PROMPT, full=full)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("page_bytes", [(64, 64, 48), (12, 12), (5,), (1 << 20, 0, 1 << 20)])
def test_the_gpu_and_the_cpu_agree_bit_for_bit(page_bytes, full):
    assert start(on_gpu(page_bytes), full).wait() == start(Memory(page_bytes), full).wait()


def test_polling_a_checksum_synchronises_nothing():
    memory, deadline = on_gpu(), time.monotonic() + 30
    torch.cuda.set_sync_debug_mode("error")
    try:
        job = start(memory, full=True)
        while job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert job.poll() == start(Memory(), full=True).wait()


def test_zeroing_reaches_the_named_pages_alone():
    memory = on_gpu()

    memory.buffers.kv.buffers.zero(USED)

    for buffer in memory.kv:
        assert (buffer == 0).all(dim=1).nonzero().flatten().tolist() == sorted(USED)


def test_what_follows_an_engines_stream_reads_what_that_has_written():
    device = torch.device("cuda:0")
    values, engines = torch.zeros(4, dtype=torch.int32, device=device), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(engines):
        torch.cuda._sleep(10**9)
        values += 7

    with streams.following(engines):
        arrived, arrival = streams.bridge_to(device).download(values)

    assert not arrival.ready()
    arrival.result()
    assert arrived.tolist() == [7] * 4
