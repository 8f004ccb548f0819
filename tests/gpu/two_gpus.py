"""Needs two GPUs. It runs in a process of its own, as the other tests open a context on GPU 0."""

import concurrent.futures
import multiprocessing
import unittest

import torch

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device.streams import CudaStream
from tests.unit.hooks.devices import Memory


def checksum(memory):
    return memory.buffers.checksum(
        [memory.buffers.kv_span([9, 3])], PromptId(1, 8), full=True
    ).wait()


def hash_on_a_worker_of_the_second_gpu():
    torch.cuda.set_device(1)
    memory = Memory(stream=CudaStream(torch.device("cuda:1")), device="cuda:1")
    torch.cuda.synchronize()
    memory.buffers.warm_up()
    with concurrent.futures.ThreadPoolExecutor() as worker:
        total = worker.submit(checksum, memory).result()
    return total, [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)]


class TwoGpus(unittest.TestCase):
    def test_a_thread_without_a_device_opens_no_context_on_gpu_0(self):
        assert torch.cuda.device_count() >= 2, "this test needs two GPUs"

        with multiprocessing.get_context("spawn").Pool(1) as rank:
            total, contexts = rank.apply(hash_on_a_worker_of_the_second_gpu)

        assert (total, contexts) == (checksum(Memory()), [False, True])
