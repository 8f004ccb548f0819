"""Notes each request as it arrives, before the scheduler can cut or replace its prompt."""

import collections
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvwatch.core.stamp import PromptId

# A finished request's transfer can still be under way, so its room is remembered for a while.
_REMEMBERED_ROOMS = 16_384


@dataclass
class _Room:
    requests: int = 0


@dataclass
class Arrival:
    room: _Room
    crc: int
    # The longest that the prompt has been: media lengthen it, rejection and truncation shorten it.
    tokens: int
    token_ids: Sequence[int] = field(repr=False)
    rejected: bool = False
    # Whether it had images or the like when it was rejected. The engine never truncates those.
    has_media: bool = False

    @property
    def shared_room(self) -> bool:
        return self.room.requests > 1

    def prompt(self, req: Any) -> PromptId:
        self.tokens = max(self.tokens, len(req.origin_input_ids))
        return PromptId(self.crc, self.tokens)

    def begins_with(self, prompt: PromptId) -> bool:
        start = self.token_ids[: prompt.tokens]
        return PromptId(_crc(start), len(start)) == prompt


def _crc(token_ids: Sequence[int]) -> int:
    return zlib.crc32(np.ascontiguousarray(token_ids, dtype=np.int64).data)


def arrival_of(req: Any) -> Arrival | None:
    arrival: Arrival | None = getattr(req, "_kvwatch_arrival", None)
    return arrival


class Arrivals:
    def __init__(self) -> None:
        self._rooms: weakref.WeakValueDictionary[int, _Room] = weakref.WeakValueDictionary()
        self._recent: collections.deque[_Room] = collections.deque(maxlen=_REMEMBERED_ROOMS)

    def created(self, req: Any) -> None:
        if req.bootstrap_room is None:
            return
        room = self._rooms.setdefault(req.bootstrap_room, _Room())
        room.requests += 1
        self._recent.append(room)
        token_ids = req.origin_input_ids
        req._kvwatch_arrival = Arrival(room, _crc(token_ids), len(token_ids), token_ids)

    def rejecting(self, req: Any) -> None:
        """The engine is about to swap the prompt for a one-token stub."""
        if arrival := arrival_of(req):
            arrival.prompt(req)
            arrival.rejected = True
            arrival.has_media |= getattr(req, "multimodal_inputs", None) is not None
