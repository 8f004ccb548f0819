"""The reading of a pass of vLLM's on a real GPU. Needs neither vLLM nor pytest."""

import unittest

from kvwatch.detectors.device import block_readers, streams
from tests.gpu.waits import synchronising_is_an_error
from tests.rig.block_passes import PAGE_SIZE, as_lists, drawn


def read(given):
    bridge = streams.bridge_to(given.table.device)
    reader = block_readers.reader_for(given, PAGE_SIZE, bridge)
    with synchronising_is_an_error():
        reading, copied = reader.read(given), bridge.mark()
    copied.result()
    return as_lists(reading)


class BlockPasses(unittest.TestCase):
    def test_the_gpu_and_the_cpu_agree_and_nothing_synchronises(self):
        for shape in [(1, 1, 1), (256, 256, 2048), (3, 8192, 16_384), (128, 128, 16_384)]:
            with self.subTest(shape=shape):
                assert read(drawn(*shape, device="cuda:0")) == read(drawn(*shape))
