"""The constants with which a digest weighs each word and each buffer."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from kvwatch.detectors.device.buffers import Group, PagedBuffers
from kvwatch.detectors.interface import Int64s

WORD_MULTIPLIER = 0x2545F4914F6CDD1D
Array = TypeVar("Array", torch.Tensor, Int64s)


def keys(numbers: Int64s, seed: int) -> Int64s:
    """Well-spread odd keys, by the SplitMix64 finaliser."""
    x = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))).view(np.int64) | 1


def fold(x: Array) -> Array:
    """Carries the high bits down, where a later product spreads them."""
    return (x >> 32) & 0xFFFFFFFF ^ x


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The words of a page that a sampled digest reads: in each buffer, one of some tokens."""

    tokens: int
    token_words: int
    # Which of a token's words.
    word: int
    # So many tokens in each buffer. Each buffer begins `hop` tokens after the last.
    count: int
    hop: int
    # Whether the page's first word and its last are read too.
    ends: bool

    def words(self, buffers: int, page_words: int) -> Int64s:
        """A row for each buffer."""
        tokens = (np.arange(buffers)[:, None] * self.hop + np.arange(self.count)) % self.tokens
        ends = np.tile(np.array([0, page_words - 1][: 2 * self.ends], np.int64), (buffers, 1))
        return np.hstack([tokens * self.token_words + self.word, ends])


@dataclass(frozen=True)
class Layout:
    """One group of buffers, with its constants on the pool's device."""

    words: torch.Tensor
    page_words: int
    # Each buffer as a matrix of pages.
    matrices: list[torch.Tensor]
    first_words: torch.Tensor
    buffer_keys: torch.Tensor
    word_keys: torch.Tensor
    # Whether every page starts on a 16-byte boundary.
    aligned: bool

    @classmethod
    def of(cls, buffers: PagedBuffers, group: Group, component: int) -> "Layout":
        words, width = buffers.words, group.page_words
        places = torch.arange(1, width + 1, device=words.device) * WORD_MULTIPLIER
        starts = np.append(group.first_words, width) * buffers.word_bytes
        return cls(
            words,
            width,
            buffers.matrices(group),
            torch.from_numpy(group.first_words).to(words.device),
            torch.from_numpy(keys(group.ordinals, component)).to(words.device),
            fold(places) | 1,
            aligned=not (starts % 16).any(),
        )

    def combine(self, sums: torch.Tensor, *, keyed: bool) -> torch.Tensor:
        """Each page's digest, from its sum in each buffer."""
        return (fold(sums).mul_(self.buffer_keys) if keyed else fold(sums)).sum(1)
