"""Notes each prompt as it arrives, before the scheduler can cut or replace it."""

import collections
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvwatch.core.stamp import PromptId

# A finished request's transfer can still be under way, so its id is remembered for a while.
_REMEMBERED_IDS = 16_384


@dataclass
class _Uses:
    requests: int = 0


@dataclass
class Prompt:
    # Pairs the request's two halves. A caller can choose it.
    handoff_id: int
    uses: _Uses
    crc: int
    # The longest that it has been: media lengthen it, rejection and truncation shorten it.
    tokens: int
    token_ids: Sequence[int] = field(repr=False)
    rejected: bool = False
    # Whether it had images or the like when it was rejected. The engine never truncates those.
    has_media: bool = False

    @property
    def shared_id(self) -> bool:
        return self.uses.requests > 1

    def identify(self, tokens_now: int) -> PromptId:
        self.tokens = max(self.tokens, tokens_now)
        return PromptId(self.crc, self.tokens)

    def rejecting(self, tokens_now: int, *, has_media: bool) -> None:
        """The engine is about to swap it for a stub."""
        self.identify(tokens_now)
        self.rejected = True
        self.has_media |= has_media

    def begins_with(self, other: PromptId) -> bool:
        start = self.token_ids[: other.tokens]
        return PromptId(_crc(start), len(start)) == other


def _crc(token_ids: Sequence[int]) -> int:
    return zlib.crc32(np.ascontiguousarray(token_ids, dtype=np.int64).data)


class PromptRegistry:
    def __init__(self) -> None:
        self._uses = weakref.WeakValueDictionary[int, _Uses]()
        self._recent = collections.deque[_Uses](maxlen=_REMEMBERED_IDS)

    def register(self, handoff_id: int, token_ids: Sequence[int]) -> Prompt:
        uses = self._uses.setdefault(handoff_id, _Uses())
        uses.requests += 1
        self._recent.append(uses)
        return Prompt(handoff_id, uses, _crc(token_ids), len(token_ids), token_ids)
