"""The constants with which a digest weighs each word and each buffer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from kvwatch.detectors.device.buffers import Group, PagedBuffers
from kvwatch.detectors.interface import Int64s

WORD_MULTIPLIER = 0x2545F4914F6CDD1D
SPLITMIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_STEP, _MIX_A, _MIX_B, _A, _B, _C = map(np.uint64, (*SPLITMIX, 30, 27, 31))
# Among a buffer's taps, beside the first words of tokens.
NO_WORD, FIRST_WORD, LAST_WORD = -1, -2, -3


def signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def keys(numbers: Int64s, seed: int) -> Int64s:
    """SplitMix64 of each number, made odd."""
    x = numbers.astype(np.uint64) * _STEP + np.uint64((SPLITMIX[0] + seed) % 2**64)
    x = (x ^ (x >> _A)) * _MIX_A
    x = (x ^ (x >> _B)) * _MIX_B
    mixed: Int64s = (x ^ (x >> _C)).view(np.int64)
    return mixed | 1


def fold(x: Int64s) -> Int64s:
    """Carries the high bits down, where a later product spreads them."""
    return (x >> 32) & 0xFFFFFFFF ^ x


def word_keys(words: Int64s) -> Int64s:
    return fold((words + 1) * WORD_MULTIPLIER) | 1


@dataclass(frozen=True)
class Layout:
    """One group of buffers, with its constants on the pool's device."""

    words: torch.Tensor
    page_words: int
    # Each buffer as a matrix of pages.
    matrices: list[torch.Tensor]
    first_words: torch.Tensor
    buffer_keys: torch.Tensor
    # Whether every page starts on a 16-byte boundary.
    aligned: bool

    @classmethod
    def of(cls, buffers: PagedBuffers, group: Group, component: int) -> "Layout":
        words, width = buffers.words, group.page_words
        starts = np.append(group.first_words, width) * buffers.word_bytes
        return cls(
            words,
            width,
            buffers.matrices(group),
            torch.from_numpy(group.first_words).to(words.device),
            torch.from_numpy(keys(group.ordinals, component)).to(words.device),
            aligned=not (starts % 16).any(),
        )


@dataclass(frozen=True, kw_only=True)
class Sample:
    """What a sampled digest reads of a page in one group of buffers: a word of some tokens."""

    tokens: int
    # So many tokens in each buffer. Each buffer begins `hop` tokens after the last.
    count: int
    hop: int
    # Whether the page's first word and its last are read too.
    ends: bool


class Taps:
    """The samples of all groups in one table, so that one launch reads them."""

    def __init__(
        self, buffers: PagedBuffers, samples: Sequence[Sample], component: int | None
    ) -> None:
        """Without a `component`, all buffers weigh the same."""
        lanes, parts = max(s.count + 2 * s.ends for s in samples), []
        for group, sample in zip(buffers.groups, samples, strict=True):
            part = np.full((4 + lanes, len(group.ordinals)), NO_WORD)
            part[0], part[1] = group.first_words, group.page_words
            part[2] = group.page_words // sample.tokens
            part[3] = 1 if component is None else keys(group.ordinals, component)
            tokens = np.arange(sample.count)[:, None] + np.arange(len(group.ordinals)) * sample.hop
            part[4 : 4 + sample.count] = tokens % sample.tokens * part[2]
            if sample.ends:
                part[-2], part[-1] = FIRST_WORD, LAST_WORD
            parts.append(part)
        self.words = buffers.words
        # A column for each buffer: its first word, the words of a page and of a token, its key, and
        # then its taps.
        self.table: Int64s = np.hstack(parts)
        self.on_device = torch.from_numpy(self.table).to(self.words.device)
        taps = self.table[4:]
        self._unmoved = np.where(taps == LAST_WORD, self.table[1] - 1, taps.clip(0))
        self._moves, self._is_read = taps >= 0, taps != NO_WORD
        self._last: tuple[int, Int64s, Int64s] | None = None

    def read(self, sample: int) -> tuple[Int64s, Int64s]:
        """By tap and buffer: where page 0 has the word that the sample picks, and its key."""
        if (last := self._last) is None or last[0] != sample:
            words = self._unmoved + self._moves * (sample % self.table[2])
            last = self._last = (sample, self.table[0] + words, word_keys(words) * self._is_read)
        return last[1:]


@dataclass(slots=True)
class Terms:
    """Pages whose digests are to be added to a job's first number, each times its place's key."""

    job: torch.Tensor
    # Where the job has so many page ids, and then as many places.
    first: int
    count: int
    seed: int
    is_keyed: bool
