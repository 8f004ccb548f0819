"""Copies what a forward pass is given, with a sum of the pages that each row reads."""

from typing import Protocol

import numpy as np
import torch

from kvwatch.detectors.device import streams
from kvwatch.detectors.device.block_passes import MOST_ENTRIES, BlockPass, Reading, place_keys


class BlockReader(Protocol):
    def read(self, given: BlockPass) -> Reading:
        """It is good once the current stream has come this far, and must be kept until then."""


class CpuReader:
    def __init__(self, width: int, page_size: int) -> None:
        self._keys, self._page_size = place_keys(width), page_size

    def read(self, given: BlockPass) -> Reading:
        rows, tokens, width = given.rows, given.tokens, given.width
        lengths, ends = given.lengths.numpy()[:rows], given.starts.numpy()[1 : rows + 1]
        entries = given.table.numpy()[:rows, :width].copy()
        for row, length in enumerate(lengths.tolist()):
            if (pages := max(0, -(-length // self._page_size))) < width:
                entries[row, pages:] = 0
        by_row = (np.einsum("ij,j", entries, self._keys[:width]), lengths, ends)
        by_token = (given.token_ids.numpy()[:tokens], given.positions.numpy()[:tokens])
        copied = np.concatenate((*by_row, *by_token, given.slots.numpy()))
        return copied, torch.from_numpy(entries) if entries.size <= MOST_ENTRIES else None


def reader_for(example: BlockPass, page_size: int, bridge: streams.Bridge) -> BlockReader:
    """The example has the device, the types and the table's width of all passes."""
    if not streams.has_kernels(example.table.device):
        return CpuReader(example.table.shape[1], page_size)
    from kvwatch.detectors.device.block_pass_kernels import KernelReader

    return KernelReader(example, page_size, bridge)
