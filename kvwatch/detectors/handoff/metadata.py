"""Binds a handoff's first token, and what else its client will see, to the handoff's id."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from kvwatch.core.findings import Kind
from kvwatch.detectors.interface import Read, Violation

WORDS = 3
# Change it when the words come to mean something else.
_MAGIC = 0x6B770001
OTHER_TOKEN = Violation(
    Kind.REQUEST_MISMATCH,
    "the handoff's first token is not the one that prefill sampled for it",
    read=Read(stray_tokens=1),
)
_OTHER_REST = Violation(
    Kind.REQUEST_MISMATCH,
    "the handoff's log-probabilities or counts are not those that prefill wrote for it",
    read=Read(is_partial=True),
)


@dataclass(frozen=True)
class Metadata:
    first_token: int
    # Log-probabilities, counts and the like.
    rest: bytes
    # As received. They must travel in one piece with the token.
    words: Sequence[int] = ()

    @property
    def is_bound(self) -> bool:
        return bool(self.words) and self.words[0] == _MAGIC

    def binding(self, handoff_id: int) -> list[int]:
        """Words that fit into 32 signed bits."""
        seed = zlib.crc32(str(handoff_id % 2**64).encode())
        parts = (str(self.first_token).encode(), self.rest)
        return [_MAGIC, *(zlib.crc32(part, seed) >> 1 for part in parts)]

    def violation(self, handoff_id: int, senders: int) -> Violation | None:
        """Several senders each write the rest, piece by piece, and may differ in it."""
        _, token, rest = self.binding(handoff_id)
        if token != self.words[1]:
            return OTHER_TOKEN
        return _OTHER_REST if senders == 1 and rest != self.words[2] else None
