"""Picks out of many records the few that must be read, by their text alone.

The others hold none of the wanted words, or a routine line that differs from an earlier one only in
its figures, times and ids. Of JSON only whole and valid records are left out, so what remains is as
sound, or as damaged, as before.
"""

import itertools
import json
import operator
import re
from collections.abc import Iterator, Sequence

from kvwatch.logs import labels
from kvwatch.logs.records import Wanted, is_named_value

# A word that takes this many values is an id or a count.
MAX_VALUES = 1000
_MAX_SHAPES, _MAX_SHAPES_AT_ONCE = 128, 16
_LONGEST_ROUTINE = 8000
_NAME = rf"""[\w.@/-]{{1,80}}(?=\\*"+ ?:|=\\*"*{labels.WORD_CHARACTER})"""
# Some writers escape these characters, which the wanted words may hold.
_ESCAPES = ("\\u0027", "\\u003d", "\\u003D")
# journald writes a line that has colour codes as an array of its bytes.
_BYTES = re.compile(r"\[\s*\d+,\s*\d+,\s*\d+,")
_BETWEEN = re.compile(r"[}\]](,\s{0,200}|\r?\n)(?=[{\[]\s*[{\[\"\d])")
_OPENING = re.compile(r'\{\s*"[^"]{1,80}"')
_DECODER = json.JSONDecoder()
# It keeps no object.
_VALIDATOR = json.JSONDecoder(object_pairs_hook=len)
# Fewer, or a list of names and values, may be the fields of one record.
_SHORTEST_RUN = 16
# A longer one may hold a run of its own.
_LONGEST_RECORD = 1 << 14
_MAX_FALSE_STARTS = 32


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


def is_encoded(text: str) -> bool:
    """Whether it may hold wanted words that show only once it is parsed."""
    has_escape = "\\" in text and any(text.rfind(escape) >= 0 for escape in _ESCAPES)
    return has_escape or bool(_BYTES.search(text))


def spans(text: str, picker: Skim) -> Iterator[tuple[int, int]]:
    """The stretches of `text` that are left."""
    kept = false_starts = 0
    at = 0 if "{" in text or text.rfind("],") >= 0 else len(text)
    is_even = True
    while false_starts < _MAX_FALSE_STARTS and (between := _BETWEEN.search(text, at)):
        starts = _even_run(text, between.end(), between[1]) if is_even else []
        is_even = bool(starts)
        starts = starts or _run(text, between.end(), between[1])
        false_starts += len(starts) == 1
        at = starts[-1]
        if len(starts) <= _SHORTEST_RUN or is_named_value(_DECODER.raw_decode(text, starts[0])[0]):
            continue
        # A record that begins a line takes its indentation with it.
        if "\n" in between[1] and (indent := len(between[1].rpartition("\n")[2])):
            starts = [start - indent for start in starts]
        run = text[starts[0] : starts[-1]]
        records = [text[start:end] for start, end in itertools.pairwise(starts)]
        encoded = {p for p, r in enumerate(records) if is_encoded(r)} if is_encoded(run) else set()
        yield kept, starts[0]
        for place in picker.needed(records, run, encoded):
            yield starts[place], starts[place + 1]
        kept = starts[-1]
    yield kept, len(text)


def _even_run(text: str, at: int, separator: str) -> list[int]:
    """As `_run`, in one parse, where the rest of the text is records that all begin alike."""
    if not (opening := _OPENING.match(text, at)):
        return []
    # Each lacks its opening, and the last may be cut.
    records = text[opening.end() :].split(separator + opening[0])[:-1]
    lengths = list(map(len, records))
    if len(records) < _SHORTEST_RUN or max(lengths) > _LONGEST_RECORD:
        return []
    try:
        # No string can hold a line break, so a split inside one does not parse.
        parsed = _VALIDATOR.decode(f"[{opening[0]}" + f",\n{opening[0]}".join(records) + "]")
    except (ValueError, RecursionError):
        return []
    widths = map((len(separator) + len(opening[0])).__add__, lengths)
    return list(itertools.accumulate(widths, initial=at)) if len(parsed) == len(records) else []


def _run(text: str, at: int, separator: str) -> list[int]:
    """Where each record starts that `separator` follows, and then where the rest does."""
    starts, decode, width = [at], _DECODER.raw_decode, len(separator)
    try:
        while text[at] in "{[":
            end = decode(text, at)[1]
            if end - at > _LONGEST_RECORD or not text.startswith(separator, end):
                break
            starts.append(at := end + width)
    except (ValueError, IndexError, RecursionError):
        pass
    return starts
