"""Picks out of many records the few that must be read, by their text alone.

The others hold none of the wanted words, or a routine line that differs from an earlier one only in
its figures, times and ids.
"""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence

from kvwatch.logs import labels
from kvwatch.logs.records import Wanted

# A word that takes this many values is an id or a count.
MAX_VALUES = 1000
_MAX_SHAPES, _MAX_SHAPES_AT_ONCE = 128, 16
_LONGEST_ROUTINE = 8000
_NAME = rf"""[\w.@/-]{{1,80}}(?=\\*"+ ?:|=\\*"*{labels.WORD_CHARACTER})"""


def holding(words: Sequence[str], records: list[str], text: str) -> set[int]:
    """`text` is all of the records."""
    # `rfind` is the quicker search.
    present = (word for word in words if text.rfind(word) >= 0)
    return {place for word in present for place, record in enumerate(records) if word in record}


class _Shape:
    """Matches the records that have the same punctuation and field names."""

    def __init__(self, parts: tuple[str | None, ...], routine: str) -> None:
        """Each part is a pattern, or None for a word."""
        self._parts, self._routine = parts, routine
        self._values: dict[int, set[str]] = {
            place: set() for place, part in enumerate(parts) if part is None
        }
        self._compile()

    def _compile(self) -> None:
        word = f"{labels.WORD_CHARACTER}+"
        self._pattern = re.compile(
            "".join(
                f"({word})" if place in self._values else word if part is None else part
                for place, part in enumerate(self._parts)
            )
        )
        # The place of the routine line's time among the groups.
        self._time = sum(place < self._parts.index(self._routine) for place in self._values)

    def sift(self, records: list[str], places: list[int]) -> tuple[list[int], list[int]]:
        """The earliest record for each set of words, and the records of other shapes."""
        fullmatch = self._pattern.fullmatch
        found = [(match := fullmatch(records[place])) and match.groups() for place in places]
        first_places = dict(zip(reversed(found), reversed(places), strict=True))
        earliest: dict[tuple[str, ...], tuple[str, int]] = {}
        for groups, place in first_places.items():
            if groups:
                key = groups[: self._time] + groups[self._time + 1 :]
                when = (groups[self._time], place)
                earliest[key] = min(earliest.get(key, when), when)
        others = list(itertools.compress(places, map(operator.not_, found)))
        for values, column in zip(self._values.values(), zip(*earliest, strict=True), strict=False):
            values.update(column)
        if any(len(values) >= MAX_VALUES for values in self._values.values()):
            self._values = {p: seen for p, seen in self._values.items() if len(seen) < MAX_VALUES}
            self._compile()
        return [place for _, place in earliest.values()], others


class Skim:
    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._token = re.compile(
            rf"(?P<routine>{wanted.routine.pattern})|(?P<time>{labels.TIME.pattern})|{_NAME}"
            rf"|(?P<word>{labels.WORD_CHARACTER}+)|[\s\S]"
        )
        self._shapes: dict[tuple[str | None, ...], _Shape] = {}

    def needed(self, records: list[str], text: str, also: set[int]) -> list[int]:
        """The places, in order, of those to read. `text` is all of the records."""
        needed = also | holding(self._wanted.rare, records, text)
        pending = sorted(holding(self._wanted.frequent, records, text) - needed)
        for _ in range(_MAX_SHAPES_AT_ONCE):
            shapes = (self._shape(records[place]) for place in pending)
            if not (shape := next(filter(None, shapes), None)):
                break
            earliest, pending = shape.sift(records, pending)
            needed.update(earliest)
        return sorted(needed.union(pending))

    def _shape(self, record: str) -> _Shape | None:
        routine = self._wanted.routine
        if len(record) > _LONGEST_ROUTINE or not routine.search(record):
            return None
        parts = tuple(self._parts(record))
        if (
            parts not in self._shapes
            and parts.count(routine.pattern) == 1
            and len(self._shapes) < _MAX_SHAPES
        ):
            self._shapes[parts] = _Shape(parts, routine.pattern)
        return self._shapes.get(parts)

    def _parts(self, record: str) -> Iterator[str | None]:
        for token in self._token.finditer(record):
            if token["routine"]:
                yield self._wanted.routine.pattern
            elif token["time"]:
                yield re.sub(r"\d+", "[0-9]+", re.escape(token[0]))
            else:
                yield None if token["word"] else re.escape(token[0])
