"""One 64-bit digest for each page, over all buffers.

Each word is multiplied by an odd key for its place in the page, so any change to one word changes
its buffer's sum. Each sum is then folded and multiplied by its buffer's key. This guards against
faults, not against an adversary who can write to the pool.
"""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from kvwatch.detectors.device.buffers import PagedBuffers
from kvwatch.detectors.device.layout import Layout, fold
from kvwatch.detectors.interface import Int64s

# What the torch path gathers at a time stays in a core's cache.
_GATHER_WORDS = 48 << 10
# From this size on, a CPU sums a page faster where it lies.
_IN_PLACE_WORDS = 4 << 10


# Gives each page's sum in each buffer. It reads all words, or the given one and perhaps both ends.
Sums = Callable[[Layout, torch.Tensor, int | None, bool], torch.Tensor]
# A transfer writes whole pages, so one word of each in every buffer will show it.
_SAMPLE = 0x9E3779B1


def torch_sums(layout: Layout, pages: torch.Tensor, middle: int | None, ends: bool) -> torch.Tensor:
    if middle is None:
        return torch.stack([_whole(m, pages, layout.word_keys) for m in layout.matrices], dim=1)
    read = (0, middle, layout.page_words - 1) if ends else (middle,)
    tensors = (layout.words, layout.word_keys, layout.first_words, pages)
    if not pages.is_cpu:
        return _sampled(read, layout.page_words, *tensors)
    # On a CPU numpy's calls cost less, and its loop has many cache misses under way at once.
    return torch.from_numpy(_sampled(read, layout.page_words, *(t.numpy() for t in tensors)))


_Array = TypeVar("_Array", torch.Tensor, Int64s)


def _sampled(read: tuple[int, ...], page_words: int, *arrays: _Array) -> _Array:
    words, weights, first_words, pages = arrays
    firsts = first_words + pages[:, None] * page_words
    terms = (words[word:].take(firsts) * weights[word : word + 1] for word in read)
    return functools.reduce(operator.add, terms)


def _whole(matrix: torch.Tensor, pages: torch.Tensor, word_keys: torch.Tensor) -> torch.Tensor:
    if not matrix.is_cpu:
        depth = max(1, 64 * _GATHER_WORDS // len(word_keys))
        return torch.cat(
            [(matrix[part] * word_keys).sum(dim=1) for part in torch.split(pages, depth)]
        )
    # numpy multiplies and adds integers in one pass, where torch takes two.
    rows, ids, weights = matrix.numpy(), pages.numpy(), word_keys.numpy()
    if len(weights) >= _IN_PLACE_WORDS:
        sums = [rows[page].dot(weights) for page in ids.tolist()]
        return torch.from_numpy(np.array(sums, dtype=np.int64))
    parts = torch.split(pages, _GATHER_WORDS // len(weights))
    sums = [np.einsum("ij,j", matrix.index_select(0, part).numpy(), weights) for part in parts]
    return torch.from_numpy(np.concatenate(sums))


@functools.cache
def best_sums(device: torch.device) -> Sums:
    if device.type != "cuda":
        return torch_sums
    from kvwatch.detectors.device.kernels import triton_sums

    return triton_sums


class Digester:
    def __init__(self, buffers: PagedBuffers, component: int = 0, sums: Sums | None = None) -> None:
        """`component` tells apart the sets of buffers of one model."""
        self.buffers = buffers
        self._layouts = [Layout.of(buffers, group, component) for group in buffers.groups]
        self._sums = sums or best_sums(buffers.words.device)

    def __call__(
        self, pages: torch.Tensor, sample: int | None, *, ends: bool = True, keyed: bool = True
    ) -> torch.Tensor:
        """`pages` must be inside the pool, and not empty.

        Given a `sample`, it reads the one word that this picks, and with `ends` the first and last.
        Unless `keyed`, the digests of several ranks' buffers add up to that of all of them.
        """
        digests = []
        for layout in self._layouts:
            inner = layout.page_words - 2
            middle = None if sample is None or inner < 1 else 1 + sample % inner
            sums = self._sums(layout, pages, middle, ends)
            digests.append((fold(sums).mul_(layout.buffer_keys) if keyed else fold(sums)).sum(1))
        return functools.reduce(torch.add, digests) if digests else torch.zeros_like(pages)

    def warm_up(self) -> None:
        """Load every kernel now: a load in mid-service can run out of memory."""
        page = torch.zeros(1, dtype=torch.int64, device=self.buffers.words.device)
        for sample, ends in ((0, True), (0, False), (None, True)):
            self(page, sample, ends=ends)


def sealing_digest(digester: Digester, pages: torch.Tensor) -> torch.Tensor:
    return digester(pages, _SAMPLE, ends=False)


class LocalBytes:
    is_remote = False

    def __init__(self, buffers: PagedBuffers, after_forward: Callable[[], None]) -> None:
        """`after_forward` orders the current stream behind the forward pass in flight."""
        self.digester = Digester(buffers)
        self._after_forward = after_forward

    def digest(self, pages: torch.Tensor, then: Callable[[torch.Tensor], None]) -> None:
        then(sealing_digest(self.digester, pages))

    def zero(self, pages: torch.Tensor | None) -> None:
        self._after_forward()
        if pages is None:
            self.digester.buffers.zero_all()
        else:
            self.digester.buffers.zero_on_device(pages)
