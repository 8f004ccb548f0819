"""What one record leaves open and another may settle: a request's end, or an export's next page."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvwatch.audit import fields, values
from kvwatch.audit.records import Record

# How many requests apart the records of one request may be.
REMEMBERED_IDS = 20_000
_LONGEST_ID = 200
_SAYS_MORE = {"hasmore", "hasnextpage", "truncated", "istruncated", "timedout", "ispartial"}
_NEXT_PAGE = {"next", "nexttoken", "nextpage", "nextpagetoken", "nextcursor", "nextlink"}
_ITEMS = ("total", "totalvalue", "totalcount", "totalitems", "totalrows", "totalresults")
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


@dataclass
class _Export:
    place: Place
    items: int = 0
    total: int = 0
    has_last_page: bool = False


class Pages:
    """An API's answer may say that it is one page of several."""

    def __init__(self) -> None:
        self._exports: dict[fields.Path, _Export] = {}

    def add(self, envelope: Record, list_at: int, items: int, place: Place) -> None:
        key = envelope.shape.paths[list_at]
        if key not in self._exports and len(self._exports) >= _MAX_EXPORTS:
            return
        export = self._exports.setdefault(key, _Export(place))
        export.items += items
        has_more = False
        for path, value in zip(envelope.shape.paths, envelope.row, strict=True):
            last = fields.plain(path[-1])
            has_more |= last in _SAYS_MORE and value is True
            has_more |= last in _NEXT_PAGE and bool(value) and bool(values.text(value))
            is_items = last in _ITEMS or fields.plain("".join(path[-2:])) in _ITEMS
            about_else = {"shards", "usage", "tokens", "cost"} & {*map(fields.plain, path)}
            if is_items and not about_else and str(value).isdecimal() and len(str(value)) < 20:
                export.total = max(export.total, int(value))
        export.has_last_page |= not has_more

    def missing(self) -> Iterator[tuple[Place, str]]:
        for export in self._exports.values():
            if export.items < export.total:
                held = (
                    f"the export holds {export.items} of the {export.total} records that it counts"
                )
                yield export.place, f"{held}; give its other pages too"
            elif not export.has_last_page:
                yield export.place, "the export says that there is more; give its other pages too"
