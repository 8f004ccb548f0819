"""Tripwire: a request's output holds a live canary marker that its own prompt lacks."""

import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from kvwatch.core import markers
from kvwatch.core.findings import Kind
from kvwatch.core.messages import printable
from kvwatch.core.reports import FAILED, PASSED, Check
from kvwatch.detectors.interface import Sink

NO_TOKENIZER, NO_KEY = "no_tokenizer", "no_canary_key"
# The most tokens that a marker is looked for in: five to a word, and one between words.
_SPAN = 6 * markers.MARKER_WORDS


class Tokenizer(Protocol):
    def __len__(self) -> int: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int], /) -> str: ...


class Tripwire:
    """Runs as a request ends. Text is made only of stretches that are thick with marker words."""

    def __init__(self, tokenizer: Tokenizer, sink: Sink) -> None:
        self._tokenizer = tokenizer
        self._sink = sink
        forms = [
            space + form
            for word in markers.WORDS
            for form in (word, word.title(), word.upper())
            for space in ("", " ")
        ]
        firsts = [self._first_token(form) for form in forms]
        # The last entry stands for every higher id.
        self._starts_word = np.zeros(max(firsts) + 2, dtype=bool)
        self._starts_word[firsts] = True

    def check(
        self,
        request_id: str,
        prompt: Sequence[int],
        output: Sequence[int],
        key: bytes | None,
        since: float,
    ) -> None:
        """A marker from before `since` may have leaked, so a client could know it."""
        outcome = PASSED if key else NO_KEY
        foreign = self._markers_in(output, key, since)
        if foreign and foreign - self._markers_in(prompt, key, since):
            outcome = FAILED
            self._sink.report(
                Kind.CANARY_LEAK,
                "a request's output holds a canary marker that its prompt lacks",
                request_id=printable(request_id),
                previous_owner="canary",
                counts={"output_tokens": len(output)},
            )
        self._sink.count_checks({Check.TRIPWIRE: outcome})

    def _markers_in(
        self, token_ids: Sequence[int], key: bytes | None, since: float
    ) -> set[markers.Marker]:
        words = markers.MARKER_WORDS
        if key is None or len(token_ids) < words:
            return set()
        # A copy: the engine cannot extend an array while its buffer is lent out.
        ids = np.array(token_ids, dtype=np.int64)
        starts = np.flatnonzero(self._starts_word.take(ids, mode="clip"))
        if len(starts) < words:
            return set()
        thick = starts[: 1 - words][starts[words - 1 :] - starts[: 1 - words] < _SPAN]
        found: set[markers.Marker] = set()
        if len(thick):
            for group in np.split(thick, np.flatnonzero(np.diff(thick) > _SPAN) + 1):
                stretch = ids[group[0] : group[-1] + _SPAN + words]
                # An image's place in a prompt is held by ids that are outside the vocabulary.
                known = stretch[(stretch >= 0) & (stretch < len(self._tokenizer))]
                text = self._tokenizer.decode(known.tolist())
                found |= markers.live_in(text, key, time.time(), since)
        return found

    def _first_token(self, text: str) -> int:
        """Past any token that is only the space in front."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return int(next((i for i in ids if self._tokenizer.decode([i]).strip()), ids[0]))
