"""What one record leaves open and another may settle: a request's end, or an export's next page."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvwatch.audit import fields, values
from kvwatch.audit.records import Record

# How many requests apart the records of one request may be.
REMEMBERED_IDS = 20_000
_LONGEST_ID = 200
_SAYS_MORE = {
    "hasmore",
    "hasnextpage",
    "truncated",
    "istruncated",
    "timedout",
    "ispartial",
    "partial",
}
_NEXT_PAGE = re.compile(
    r"next(page)?(token|cursor|link|url|uri|offset|marker)?|after|(page|continuation)token"
    r"|lastevaluatedkey"
)
_ITEMS = re.compile(
    r"total(value|count|items|rows|results|records|hits|elements)?|recordsmatched|numfound"
    r"|rowsbeforelimit\w*"
)
_PAGES = re.compile(r"totalpages|(num|last)pages?|pagecount")
_MAX_EVENTS = 1000
_MAX_EXPORTS = 100


class Place(NamedTuple):
    file: str
    line: int
    # Where one JSON document holds several records, the way to this one: "hits.hits[2]".
    item: str = ""


class OpenRequests:
    """Requests that the log mentions without a length, which their last record may still give."""

    def __init__(self) -> None:
        # From a server's access lines, which have no id: how many it refused, and how many more it
        # answered than it logged with a length.
        self.refused = 0
        self.unlogged = 0
        self.first_unlogged: Place | None = None
        self._open: dict[Any, tuple[Place, str, bool]] = {}
        self._ended: set[Any] = set()
        self._ended_earlier: set[Any] = set()

    def end(self, request_id: Any) -> None:
        ended = self._ended
        ended.add(request_id)
        if len(ended) >= REMEMBERED_IDS:
            self._settle()
            self._ended_earlier, self._ended = ended, set()

    def open(self, request_id: Any, place: Place, why: str, *, is_answered: bool) -> bool:
        """False if it cannot be remembered, and so counts as unknown at once."""
        if request_id in self._ended or request_id in self._ended_earlier:
            return True
        if len(self._open) >= REMEMBERED_IDS or len(str(request_id)) > _LONGEST_ID:
            return request_id in self._open
        if is_answered or request_id not in self._open:
            self._open[request_id] = (place, why, is_answered)
        return True

    def left(self) -> Iterator[tuple[Place, str, int]]:
        """Where, why and how many."""
        self._settle()
        for place, why, is_answered in self._open.values():
            if self.refused and not is_answered:
                self.refused -= 1
            else:
                self.unlogged -= 1
                yield place, why, 1
        if self.unlogged > 0 and self.first_unlogged:
            why = f"access lines show {self.unlogged} more answered than are logged with a length"
            yield self.first_unlogged, why, self.unlogged

    def _settle(self) -> None:
        for request_id in self._open.keys() & self._ended:
            del self._open[request_id]


class Events:
    """A record without an id or a status is still a request's if its message is that of others."""

    def __init__(self) -> None:
        self._counted: set[str] = set()
        self._uncounted: dict[str, tuple[Place, int]] = {}

    def add_counted(self, record: Record) -> None:
        if len(self._counted) < _MAX_EVENTS and record.filled(fields.TOKENS):
            self._counted.add(_event(record))

    def add_uncounted(self, record: Record, place: Callable[[], Place]) -> None:
        event = _event(record)
        if known := self._uncounted.get(event):
            self._uncounted[event] = (known[0], known[1] + 1)
        elif event and (event in self._counted or len(self._uncounted) < _MAX_EVENTS):
            self._uncounted[event] = (place(), 1)

    def uncounted(self) -> list[tuple[Place, int]]:
        """The first of each kind, and how many there are."""
        return [found for event, found in self._uncounted.items() if event in self._counted]


def _event(record: Record) -> str:
    """Empty for a record that has no message, or one too long to be the name of an event."""
    event = " ".join(map(str, record.all(fields.MESSAGE)))
    return event if len(event) <= _LONGEST_ID else ""


@dataclass
class _Export:
    place: Place
    items: int = 0
    pages: int = 0
    has_last_page: bool = False


class Pages:
    """An API's answer may say that it is one page of several."""

    def __init__(self) -> None:
        # By the list's name, and the numbers of records and pages that the export claims.
        self._exports: dict[tuple[fields.Path, int, int], _Export] = {}

    def add(self, envelope: Record, list_at: int, items: int, place: Place) -> None:
        total = pages = 0
        has_more = False
        for path, value in zip(envelope.shape.paths, envelope.row, strict=True):
            names = [*map(fields.plain, path)]
            is_number = type(value) in (int, float, str) and len(str(value)) < 20
            digits = str(value).removesuffix(".0") if is_number else ""
            number = int(digits) if digits.isdecimal() else 0
            has_more |= names[-1] in _SAYS_MORE and value is True
            has_more |= bool(_NEXT_PAGE.fullmatch(names[-1]) and value and values.text(value))
            has_more |= names[-2:] == ["shards", "failed"] and number > 0
            if _PAGES.fullmatch(names[-1]):
                pages = number
            is_items = _ITEMS.fullmatch(names[-1]) or _ITEMS.fullmatch("".join(names[-2:]))
            if is_items and not {"shards", "usage", "tokens", "cost"} & {*names}:
                total = max(total, number)
        key = (envelope.shape.paths[list_at], total, pages)
        is_whole = not has_more and items >= total and pages < 2
        if key in self._exports or len(self._exports) < _MAX_EXPORTS * (1 if is_whole else 2):
            export = self._exports.setdefault(key, _Export(place))
            export.items += items
            export.pages += 1
            export.has_last_page |= not has_more

    def missing(self) -> Iterator[tuple[Place, str]]:
        for (_, total, pages), export in self._exports.items():
            if export.items < total:
                gap = f"holds {export.items} of the {total} records that it counts"
            elif export.pages < pages or not export.has_last_page:
                gap = "says that there is more"
            else:
                continue
            yield export.place, f"the export {gap}; give its other pages too"
