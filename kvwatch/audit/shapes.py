"""What a record's names and types say. A log has few shapes, so each is worked out once."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvwatch.audit import fields
from kvwatch.audit.fields import Path

_MAX_SHAPES = 512
_MAX_KEYS_IN_PATH = 20
_MAX_REFUSALS, _LONGEST_REFUSAL = 64, 500
_LABELS = {fields.REQUEST_ID, fields.TIME, fields.CLOCK, fields.TENANT, fields.MODEL}
_OF_A_REQUEST = {
    *(fields.TOKENS, fields.USAGE, fields.OUTPUT),
    *(fields.STATUS, fields.ERROR, fields.FINISH_REASON),
}


class Shape:
    """What records with the same keys, and values of the same types, have in common."""

    def __init__(
        self, paths: Sequence[Path], types: Sequence[type], given: Mapping[str, str]
    ) -> None:
        self.paths, self.given = paths, given
        self.names = [fields.read_name(path) for path in paths]
        self.places: dict[str, list[int]] = {}
        for field, places in fields.locate(paths, given).items():
            # An object or list where a count belongs is a count that cannot be read.
            any_type = field in (fields.TOKENS, fields.USAGE)
            if kept := [at for at in places if any_type or types[at] not in (dict, list)]:
                self.places[field] = kept
        self.lists = [at for at, kind in enumerate(types) if kind is list]
        self.strings = [at for at, kind in enumerate(types) if kind is str]
        self.has_usage = fields.TOKENS in self.places or fields.USAGE in self.places
        # The strings and lists that may hold a record. A prompt or a chat's message never does.
        is_chat = ("role",) in paths and ("content",) in paths
        open_to = {at for at, name in enumerate(self.names) if not (is_chat or name.is_prompt)}
        times = self.places.get(fields.TIME, ())
        self.quoting = [at for at in self.strings if at in open_to and at not in times]
        self.nesting = [at for at in self.lists if at in open_to]
        # Docker's field for a line, or for a part of one.
        self.part_at = paths.index(("log",)) if {("log",), ("stream",)} <= {*paths} else None
        self.is_wrapper = not (self.lists or self.places.keys() & _OF_A_REQUEST)
        # A list of usages is several requests', and no place for this one's.
        self.has_own_usage = self.has_usage and not any(
            types[at] is list for at in self.places.get(fields.USAGE, ())
        )
        # Counts of tokens under names that are not known.
        self.other_counts = [
            at
            for at, name in enumerate(self.names)
            if name.field not in (fields.TOKENS, fields.OUTPUT)
            and name.may_be_length
            and types[at] in (int, str)
        ]
        self.id_at = self.places.get(fields.REQUEST_ID, [None])[0]
        counts = [at for f in (fields.TOKENS, *fields.CACHES) for at in self.places.get(f, ())]
        is_plain = (
            fields.TOKENS in self.places
            and types[counts[0]] in (int, str)
            and fields.REQUESTS not in self.places
            and not self.is_total
            and all(self.names[at].unit == 1 for at in counts)
        )
        # The prompt is no longer than the sum of these. Empty where that needs a closer look.
        self.counts = [at for at in counts if types[at] is not type(None)] if is_plain else []
        # Nor is it longer than the total, which may show tokens that no other count has.
        self.totals = [at for at in self.places.get(fields.TOTAL, ()) if types[at] in (int, str)]
        self.is_reported = False
        # The places that can bear on a request's outcome, and what they held in refused requests.
        self._deciding = [at for f, ats in self.places.items() if f not in _LABELS for at in ats]
        self._refusals: set[str] = set()

    def note_refusal(self, row: Sequence[Any]) -> None:
        """It got an HTTP error, and has no count."""
        if len(self._refusals) < _MAX_REFUSALS and len(said := self._said(row)) < _LONGEST_REFUSAL:
            self._refusals.add(said)

    def is_known_refusal(self, row: Sequence[Any]) -> bool:
        return bool(self._refusals) and self._said(row) in self._refusals

    def _said(self, row: Sequence[Any]) -> str:
        return repr([row[at] for at in self._deciding])

    @property
    def is_total(self) -> bool:
        """Its count is called a total, and nothing shows that it is of one request."""
        counts = self.places.get(fields.TOKENS)
        of_one = {fields.REQUEST_ID, fields.FINISH_REASON, fields.STATUS} & self.places.keys()
        if not counts or fields.TOKENS in self.given:
            return False
        words = self.names[counts[0]].words
        return bool(words & {"totals", "summary", "aggregations"}) or (
            "total" in words and not of_one
        )

    def short_length(self, row: Sequence[Any], limit: int) -> int:
        """The sum of its counts if that is plainly under the limit, else 0."""
        length = 0
        for at in self.counts:
            count = row[at]
            if type(count) is not int:
                count = _plain_number(count)
            length += count
            if count < 0 or not length:  # cached tokens alone are no length
                return 0
        for at in self.totals:
            total = row[at]
            if not 0 <= (total if type(total) is int else _plain_number(total)) < limit:
                return 0
        return length if length < limit else 0


def _plain_number(written: Any) -> int:
    """-1 for anything but digits or an empty cell."""
    is_plain = type(written) is str and len(written) < 20 and (written.isdecimal() or not written)
    return int(written or 0) if is_plain else -1


class Shapes:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.has_counts = False
        self._given = given
        self._known: dict[tuple[Any, ...], Shape] = {}

    def spread(self, document: dict[str, Any]) -> tuple[Shape, list[Any]]:
        """Every value of the object and of the objects in it, breadth first."""
        row, keys = [*document.values()], [tuple(document)]
        for value in row:
            if type(value) is dict:
                keys.append(tuple(value))
                row += value.values()
        key = (*keys, *map(type, row))
        return self._known.get(key) or self._learn(key, document, row), row

    def _learn(self, key: tuple[Any, ...], document: dict[str, Any], row: list[Any]) -> Shape:
        paths: list[Path] = [(name,) for name in document]
        for at, value in enumerate(row):
            if type(value) is dict:
                paths += [(*paths[at][-_MAX_KEYS_IN_PATH:], name) for name in value]
        if len(self._known) >= _MAX_SHAPES:
            self._known.clear()
        shape = self._known[key] = Shape(paths, [*map(type, row)], self._given)
        self.has_counts |= shape.has_usage
        return shape
