"""The checksum on a real GPU. Needs torch with CUDA and Triton, and neither SGLang nor pytest."""

import concurrent.futures
import itertools
import unittest

import torch

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device import streams
from kvwatch.detectors.device.streams import CudaStream
from tests.gpu.waits import LONG_KERNEL_CYCLES, synchronising_is_an_error
from tests.unit.hooks.devices import Memory

PROMPT = PromptId(0xF2345678, 20)
USED = [9, 3, 40, 41, 63]
DEVICE = torch.device("cuda:0")


def on_gpu(page_bytes=(64, 64, 48)):
    memory = Memory(page_bytes, stream=CudaStream(DEVICE), device=DEVICE)
    torch.cuda.synchronize()
    memory.buffers.warm_up()
    return memory


def start(memory, full):
    return memory.buffers.checksum([memory.buffers.kv_span(USED)], PROMPT, full=full)


class Checksums(unittest.TestCase):
    def test_the_gpu_and_the_cpu_agree_bit_for_bit(self):
        shapes = [(64, 64, 48), (12, 12), (5,), (1 << 20, 0, 1 << 20)]
        for shape, full in itertools.product(shapes, (False, True)):
            with self.subTest(shape=shape, full=full):
                assert start(on_gpu(shape), full).wait() == start(Memory(shape), full).wait()

    def test_polling_synchronises_nothing(self):
        memory = on_gpu()

        with synchronising_is_an_error():
            total = start(memory, full=True).poll(30)

        assert total == start(Memory(), full=True).wait()

    def test_a_worker_thread_with_no_current_device_gets_it_while_a_pass_runs(self):
        memory = on_gpu()
        torch.cuda._sleep(LONG_KERNEL_CYCLES)
        busy = torch.cuda.current_stream().record_event()

        with concurrent.futures.ThreadPoolExecutor() as worker:
            total = worker.submit(lambda: start(memory, full=False).wait()).result()

        assert not busy.query()
        assert total == start(Memory(), full=False).wait()

    def test_zeroing_reaches_the_named_pages_alone_and_does_not_wait(self):
        memory = on_gpu()

        with synchronising_is_an_error():
            memory.buffers.zero(USED, None)

        for buffer in memory.kv:
            assert (buffer == 0).all(dim=1).nonzero().flatten().tolist() == sorted(USED)

    def test_what_follows_an_engines_stream_reads_what_that_has_written(self):
        values, engines = (
            torch.zeros(4, dtype=torch.int32, device=DEVICE),
            torch.cuda.Stream(DEVICE),
        )
        values += 0  # loading its kernel later would wait
        streams.bridge_to(DEVICE).download(values)[1].result()
        with torch.cuda.stream(engines):
            torch.cuda._sleep(LONG_KERNEL_CYCLES)
            values += 7

        with streams.following(engines):
            arrived, arrival = streams.bridge_to(DEVICE).download(values)

        assert not arrival.ready()
        arrival.result()
        assert arrived.tolist() == [7] * 4
