"""What a forward pass is given, where the table lists pages and is judged elsewhere."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from kvwatch.detectors.device.layout import keys
from kvwatch.detectors.interface import Int64s

_SEED = 0x626C
# Of a pass's table, that are kept to name a leak's victims. The pool leaves little memory.
MOST_ENTRIES = 1 << 20
# What `Seen.of` takes apart, and the entries that the pass reads, unless they are too many.
Reading = tuple[Int64s, torch.Tensor | None]


@functools.cache
def place_keys(width: int) -> Int64s:
    """A row's sum weighs each page by its place, so it shows one that has changed or moved."""
    return keys(np.arange(width), _SEED)


@dataclass(slots=True, kw_only=True)
class BlockPass:
    """The tensors that the pass really gets, with their padding."""

    rows: int
    tokens: int
    # The most pages that a row is to read. One that is longer fails by its length.
    width: int
    # For each request.
    table: torch.Tensor
    lengths: torch.Tensor
    # Where its tokens begin among those of the pass. One more says where the last one's end.
    starts: torch.Tensor
    # For each token.
    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor


@dataclass(slots=True)
class Seen:
    sums: Int64s
    lengths: Int64s
    ends: Int64s
    token_ids: Int64s
    positions: Int64s
    slots: Int64s
    padding: Int64s

    @classmethod
    def of(cls, copied: Int64s, rows: int, tokens: int) -> "Seen":
        cut, end = 3 * rows, 3 * (rows + tokens)
        by_row, by_token = copied[:cut].reshape(3, rows), copied[cut:end].reshape(3, tokens)
        # An array unpacks slowly.
        of_rows = by_row[0], by_row[1], by_row[2]
        return cls(*of_rows, by_token[0], by_token[1], by_token[2], copied[end:])
