"""The buffers that the engine registers with its transport, seen as pages of opaque words.

Working from addresses covers every attention layout. All buffers share one flat view, so that
reading a page of each costs one kernel launch and not one per layer.
"""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from kvwatch.detectors.interface import Ids, Int64s

_WORD_TYPES = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


@dataclass(frozen=True)
class Region:
    address: int
    size_bytes: int
    page_bytes: int


@dataclass(frozen=True)
class Group:
    """The buffers that have one page size."""

    page_words: int
    # Per buffer: its first word in the flat view, and its place in the engine's list.
    first_words: Int64s
    ordinals: Int64s


class PagedBuffers:
    """Buffers that are addressed by the same page ids."""

    def __init__(self, regions: Sequence[Region], device: torch.device) -> None:
        # Some pools register empty buffers, whose address must not be touched.
        used = {i: r for i, r in enumerate(regions) if 0 < r.page_bytes <= r.size_bytes}
        self._regions = regions
        self.word_bytes = math.gcd(8, *(math.gcd(r.address, r.page_bytes) for r in used.values()))
        self.shape = (self.word_bytes, [(i, region.page_bytes) for i, region in used.items()])
        self.page_count = min((r.size_bytes // r.page_bytes for r in used.values()), default=0)
        self.groups: list[Group] = []
        self.words = torch.empty(0, dtype=_WORD_TYPES[self.word_bytes], device=device)
        if not used:
            return
        low = min(r.address for r in used.values())
        high = max(r.address + self.page_count * r.page_bytes for r in used.values())
        self.words = _view(low, high - low, device).view(self.words.dtype)
        for page_bytes in sorted({r.page_bytes for r in used.values()}):
            members = {i: r for i, r in used.items() if r.page_bytes == page_bytes}
            first_words = [(r.address - low) // self.word_bytes for r in members.values()]
            self.groups.append(
                Group(page_bytes // self.word_bytes, np.array(first_words), np.array([*members]))
            )

    @property
    def page_bytes(self) -> int:
        """Over all buffers."""
        return sum(size for _, size in self.shape[1])

    def divided(self, pieces: int) -> "PagedBuffers | None":
        """The same memory, with each page taken as so many. None if they do not divide."""
        if any(region.page_bytes % pieces for region in self._regions):
            return None
        smaller = [replace(r, page_bytes=r.page_bytes // pieces) for r in self._regions]
        return PagedBuffers(smaller, self.words.device)

    def bounded(self, page_ids: Ids) -> Int64s:
        """Return a checked copy. The flat view has holes, and one stray access kills a GPU."""
        pages = np.array(page_ids, dtype=np.int64).reshape(-1)
        if self.groups and np.count_nonzero(pages.view(np.uint64) >= self.page_count):
            raise IndexError("a page id lies outside the pool")
        return pages

    def matrices(self, group: Group) -> list[torch.Tensor]:
        """Each buffer of the group, with one page a row."""
        size = self.page_count * group.page_words
        return [
            self.words[first : first + size].view(self.page_count, -1)
            for first in group.first_words.tolist()
        ]

    def zero_all(self) -> None:
        with torch.inference_mode():
            for matrix in (matrix for group in self.groups for matrix in self.matrices(group)):
                matrix.zero_()


def regions(*columns: Sequence[int]) -> list[Region]:
    """From three lists: addresses, sizes and page sizes."""
    return [Region(*row) for row in zip(*columns, strict=True)]


class _DeviceMemory:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _view(address: int, size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    # Naming a device here would copy the span, holes included, if it were on another one.
    view = torch.as_tensor(_DeviceMemory(address, size))
    if view.device != device or view.data_ptr() != address:
        raise ValueError("the registered buffers are not on the pool's device")
    return view
