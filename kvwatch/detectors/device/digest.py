"""One 64-bit digest for each page, over all buffers.

Each word is multiplied by an odd key for its place in the page, so any change to one word changes
its buffer's sum. Each sum is then folded and multiplied by its buffer's key. This guards against
faults, not against an adversary who can write to the pool.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from kvwatch.detectors.device.buffers import PagedBuffers
from kvwatch.detectors.device.layout import Array, Layout, Sample, fold

# What the torch path gathers at a time stays in a core's cache.
_GATHER_WORDS = 48 << 10
# From this size on, a CPU sums a page faster where it lies.
_IN_PLACE_WORDS = 4 << 10


# Gives each page's digest, of all its words or of a sample, and keyed by buffer or not.
Digests = Callable[[Layout, torch.Tensor, Sample | None, bool], torch.Tensor]
# One word of a token is as good as another to show that it was written.
_SEALED_WORD = 0x9E3779B1


def torch_digests(
    layout: Layout, pages: torch.Tensor, sample: Sample | None, keyed: bool
) -> torch.Tensor:
    if sample is None:
        sums = [_whole(matrix, pages, layout.word_keys) for matrix in layout.matrices]
        return layout.combine(torch.stack(sums, dim=1), keyed=keyed)
    read, width = _words(sample, len(layout.matrices), layout.page_words), layout.page_words
    tensors = (layout.words, layout.word_keys, layout.first_words, layout.buffer_keys, pages)
    if not pages.is_cpu:
        return _sampled(width, keyed, torch.from_numpy(read).to(pages.device), *tensors)
    # On a CPU numpy's calls cost less, and its loop has many cache misses under way at once.
    return torch.from_numpy(_sampled(width, keyed, read, *(t.numpy() for t in tensors)))


_words = functools.lru_cache(64)(Sample.words)


def _sampled(page_words: int, keyed: bool, *arrays: Array) -> Array:
    read, words, word_keys, first_words, buffer_keys, pages = arrays
    places = (first_words[:, None] + read) + pages[:, None, None] * page_words
    folded = fold((words.take(places) * word_keys[read]).sum(2))
    digests: Array = (folded * buffer_keys if keyed else folded).sum(1)
    return digests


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
def best_digests(device: torch.device) -> Digests:
    if device.type != "cuda":
        return torch_digests
    from kvwatch.detectors.device.kernels import triton_digests

    return triton_digests


class Digester:
    def __init__(
        self,
        buffers: PagedBuffers,
        component: int = 0,
        *,
        tokens: int = 1,
        digests: Digests | None = None,
    ) -> None:
        """`component` tells apart the sets of buffers of one model. A page has so many `tokens`."""
        self.buffers = buffers
        self._layouts = [Layout.of(buffers, group, component) for group in buffers.groups]
        self._tokens = tokens
        self._digests = digests or best_digests(buffers.words.device)

    def __call__(
        self, pages: torch.Tensor, sample: int | None, *, ends: bool = True, keyed: bool = True
    ) -> torch.Tensor:
        """`pages` must be inside the pool, and not empty.

        A `sample` picks one word of a token. The buffers share the page's tokens out between them,
        so that a write to any one token is seen. With `ends` each adds its first word and its last.
        Unless `keyed`, the digests of several ranks' buffers add up to that of all of them. A rank
        cannot know which tokens the others read, so then every buffer reads them all.
        """

        def words(layout: Layout) -> Sample | None:
            sharing = len(layout.matrices) if keyed else 1
            return None if sample is None else self._sample(layout, sample, sharing, ends=ends)

        return self._sum(pages, words, keyed=keyed)

    def first_tokens(self, pages: torch.Tensor) -> torch.Tensor:
        """Of each page's first token alone, which stays as it is while the page fills."""

        def words(layout: Layout) -> Sample:
            return replace(self._sample(layout, _SEALED_WORD, 1, ends=False), count=1, hop=0)

        return self._sum(pages, words, keyed=True)

    def warm_up(self) -> None:
        """Load every kernel now: a load in mid-service can run out of memory."""
        page = torch.zeros(1, dtype=torch.int64, device=self.buffers.words.device)
        for sample, ends in ((0, True), (0, False), (None, True)):
            self(page, sample, ends=ends)
        self.first_tokens(page)

    def _sample(self, layout: Layout, word: int, sharing: int, *, ends: bool) -> Sample:
        tokens = min(self._tokens, layout.page_words)
        width, count = layout.page_words // tokens, -(-tokens // sharing)
        return Sample(
            tokens=tokens, token_words=width, word=word % width, count=count, hop=count, ends=ends
        )

    def _sum(
        self, pages: torch.Tensor, words: Callable[[Layout], Sample | None], *, keyed: bool
    ) -> torch.Tensor:
        digests = [self._digests(layout, pages, words(layout), keyed) for layout in self._layouts]
        return functools.reduce(torch.add, digests) if digests else torch.zeros_like(pages)


def sealing_digest(digester: Digester, pages: torch.Tensor) -> torch.Tensor:
    return digester(pages, _SEALED_WORD, ends=False)


class LocalBytes:
    is_remote = False

    def __init__(
        self, buffers: PagedBuffers, page_size: int, after_forward: Callable[[], None]
    ) -> None:
        """`after_forward` orders the current stream behind the forward pass in flight."""
        self.digester = Digester(buffers, tokens=page_size)
        self._after_forward = after_forward

    def digest(self, pages: torch.Tensor, then: Callable[[torch.Tensor], None]) -> None:
        then(sealing_digest(self.digester, pages))

    def zero(self, pages: torch.Tensor | None) -> None:
        self._after_forward()
        if pages is None:
            self.digester.buffers.zero_all()
        else:
            self.digester.buffers.zero_on_device(pages)
