"""The KV checksum: a sum over words, each mixed with its prompt, position, buffer and offset.

Being a sum, it does not depend on how a handoff was cut into chunks. It guards against faults,
not against an adversary who can write to the pool.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from kvwatch.core.stamp import CHECKSUM_BITS, Checksum, PromptId
from kvwatch.engine_hooks.buffers import Group, PagedBuffers, PageIds
from kvwatch.engine_hooks.stream import Pending, Stream, Upload

# Part of every layout. Raise it when the value changes, and mixed fleets will compare counts only.
ALGORITHM = 1
_BLOCK_WORDS = 1 << 19
# Bounds the launches per poll: a full device queue would block the scheduler.
_BLOCKS_PER_POLL = 16
_MULTIPLIER = 0x2545F4914F6CDD1D

_Int64s = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Span:
    """Pages of one handoff; the first of them is the handoff's page number `position`."""

    buffers: PagedBuffers
    pages: PageIds
    position: int = 0
    # Tells apart the components of a model's state.
    component: int = 0


@dataclass(frozen=True)
class _Block:
    """Per page, per buffer and per word: a share of the word's index, and a share of its key."""

    words: torch.Tensor
    offsets: tuple[_Int64s, _Int64s, _Int64s]
    keys: tuple[_Int64s, _Int64s, _Int64s]


def finish(layout: int, total: int) -> Checksum:
    """Every input bit reaches the top bits of the sum, so those are kept."""
    return Checksum(layout, total % 2**64 >> 64 - CHECKSUM_BITS)


class Job:
    def __init__(self, hasher: "Hasher", blocks: Iterator[_Block]) -> None:
        self._hasher = hasher
        self._blocks = blocks
        self._total = 0
        self._pending = self._submit()

    def poll(self) -> int | None:
        """The sum once it is complete. Never waits for the device."""
        if self._pending and self._pending.ready():
            self._advance(self._pending)
        return None if self._pending else self._total

    def wait(self) -> int:
        while self._pending:
            self._advance(self._pending)
        return self._total

    def _advance(self, pending: Pending) -> None:
        self._total += pending.result()
        self._pending = self._submit()

    def _submit(self) -> Pending | None:
        blocks = list(itertools.islice(self._blocks, _BLOCKS_PER_POLL))
        return self._hasher.submit(blocks) if blocks else None


class Hasher:
    """Holds all large scratch memory from the start, so that no later request can run out of it."""

    def __init__(
        self, device: torch.device, stream: Stream, block_words: int = _BLOCK_WORDS
    ) -> None:
        self._stream = stream
        self._block_words = block_words
        self._scratch = torch.empty((3, block_words), dtype=torch.int64, device=device)

    def start(self, spans: Sequence[Span], prompt: PromptId, *, full: bool) -> Job:
        """Sampled, it reads each page's first word, its last, and one that the prompt picks."""
        seed = prompt.crc << 32 | prompt.tokens
        blocks = (
            block
            for span in spans
            for group in span.buffers.groups
            for block in self._plan(span, group, seed, full)
        )
        return Job(self, blocks)

    def submit(self, blocks: list[_Block]) -> Pending:
        return self._stream.submit(
            lambda upload: functools.reduce(torch.add, (self._sum(b, upload) for b in blocks))
        )

    def _plan(self, span: Span, group: Group, seed: int, full: bool) -> Iterator[_Block]:
        last = group.page_words - 1
        picked = (seed >> 32) % group.page_words
        words = np.arange(last + 1) if full else np.array(sorted({0, picked, last}))
        # One odd share and two even ones make every key odd, so multiplying by it loses nothing.
        page_keys = _keys(np.arange(len(span.pages)) + span.position, seed) | 1
        buffer_keys = _keys(group.ordinals + (span.component << 32), 1 << 62) << 1
        word_keys = _keys(words, 1 << 63) << 1
        page_offsets = span.pages * group.page_words

        width = min(len(words), self._block_words // len(group.ordinals))
        depth = self._block_words // (width * len(group.ordinals))
        for page, word in itertools.product(
            range(0, len(span.pages), depth), range(0, len(words), width)
        ):
            p, w = slice(page, page + depth), slice(word, word + width)
            yield _Block(
                span.buffers.words,
                (page_offsets[p], group.first_words, words[w]),
                (page_keys[p], buffer_keys, word_keys[w]),
            )

    def _sum(self, block: _Block, upload: Upload) -> torch.Tensor:
        shape = [len(share) for share in block.offsets]
        shares = upload(torch.from_numpy(np.concatenate([*block.offsets, *block.keys])))
        pages, buffers, words, page_keys, buffer_keys, word_keys = torch.split(shares, shape * 2)
        size = shape[0] * shape[1] * shape[2]
        index, value, key = self._scratch[:, :size].unbind()

        def spread(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, out: torch.Tensor) -> None:
            rows = value[: shape[0] * shape[1]].view(shape[:2])
            torch.add(a[:, None], b, out=rows)
            torch.add(rows[:, :, None], c, out=out.view(shape))

        spread(pages, buffers, words, index)
        spread(page_keys, buffer_keys, word_keys, key)
        if block.words.dtype == torch.int64:
            torch.take(block.words, index, out=value)
        else:
            value.copy_(torch.take(block.words, index))
        value.add_(key).mul_(_MULTIPLIER)
        high = torch.bitwise_right_shift(value, 32, out=index).bitwise_and_(0xFFFFFFFF)
        return value.bitwise_xor_(high).mul_(key).sum()


def _keys(numbers: _Int64s, seed: int) -> _Int64s:
    """Well-spread 64-bit keys, by the SplitMix64 finaliser."""
    x = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))).view(np.int64)
