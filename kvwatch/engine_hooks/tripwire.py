"""Tripwire: a request's output holds a live canary marker that its own prompt lacks."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvwatch.core import markers
from kvwatch.core.findings import Kind
from kvwatch.core.reports import FAILED, PASSED, Check
from kvwatch.core.text import printable
from kvwatch.engine_hooks.latch import LatchWatcher
from kvwatch.engine_hooks.reporter import Reporter

NO_TOKENIZER, NO_KEY = "no_tokenizer", "no_canary_key"
# The most tokens that a marker is looked for in: five to a word, and one between words.
_SPAN = 6 * markers.MARKER_WORDS


class Tripwire:
    """Runs as a request ends. Text is made only of stretches that are thick with marker words."""

    def __init__(
        self,
        tokenizer: Any,
        watcher: LatchWatcher,
        reporter: Reporter,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._tokenizer = tokenizer
        self._watcher = watcher
        self._reporter = reporter
        self._clock = clock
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

    def ended(self, req: Any) -> None:
        if not req.finished():  # it is retracted, and will be back
            return
        outcome = PASSED if self._watcher.keys.key else NO_KEY
        foreign = self._markers_in(req.output_ids)
        if foreign and foreign - self._markers_in(req.origin_input_ids):
            outcome = FAILED
            self._reporter.report(
                Kind.CANARY_LEAK,
                "a request's output holds a canary marker that its prompt lacks",
                request_id=printable(req.rid),
                previous_owner="canary",
                counts={"output_tokens": len(req.output_ids)},
            )
        self._reporter.count_checks({Check.TRIPWIRE: outcome})

    def _markers_in(self, token_ids: Sequence[int]) -> set[markers.Marker]:
        key, words = self._watcher.keys.key, markers.MARKER_WORDS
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
                found |= markers.live_in(text, key, self._clock(), self._watcher.serving_since)
        return found

    def _first_token(self, text: str) -> int:
        """Past any token that is only the space in front."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return int(next((i for i in ids if self._tokenizer.decode([i]).strip()), ids[0]))
