"""Passes of random numbers, in the types that vLLM's model runner has."""

import numpy as np
import torch

from kvwatch.detectors.device.block_passes import BlockPass

PAGE_SIZE = 16
_PADDING = 3


def drawn(rows, tokens, width, device="cpu"):
    """Its table is wider than it reads, and some of its lengths reach beyond that or are 0."""
    rng = np.random.default_rng([rows, tokens, width])

    def numbers(shape, dtype, low=-1, high=2**31):
        return torch.from_numpy(rng.integers(low, high, shape)).to(device, dtype)

    return BlockPass(
        rows=rows,
        tokens=tokens,
        width=width,
        table=numbers((rows + _PADDING, width + _PADDING), torch.int32),
        lengths=numbers(rows + _PADDING, torch.int32, 0, (width + 2) * PAGE_SIZE),
        starts=numbers(rows + _PADDING, torch.int32),
        token_ids=numbers(tokens + _PADDING, torch.int32),
        positions=numbers(tokens + _PADDING, torch.int64),
        slots=numbers(tokens + _PADDING, torch.int64, high=2**40),
    )


def as_lists(reading):
    copied, entries = reading
    return copied.tolist(), None if entries is None else entries.tolist()
