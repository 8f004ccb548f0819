"""Parses JSON that spans lines, or is too long to hold, in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any

import ijson

from kvwatch.logs.files import for_json

# An array or object of more values than this is not kept whole.
_MAX_VALUES = 300_000
_MAX_DEPTH = 64
_ENDS = ("end_map", "end_array")
_STARTS = ("start_map", "start_array")

# Gets an oversized container's path, the items read since the last call, and what it then returned.
Reduce = Callable[[str, Any, Any], Any]


class JsonStream:
    """Takes pieces of text until one ends where a document does."""

    def __init__(self, first: str, pieces: Iterator[str], reduce: Reduce) -> None:
        self.broken = False
        # The piece that was taken last. If the JSON is broken, that is where.
        self.piece = first
        self._first: str | None = first
        self._pieces = pieces
        self._reduce = reduce
        self._inside = False
        self._held = 0
        self._events = self._parse()

    def documents(self) -> Iterator[Any]:
        """Of a broken document, the part before the break."""
        for event, value in self._events:
            self._inside, self._held = True, 0
            yield self._container(event, "", 0) if event in _STARTS else value
            self._inside = False

    def read(self, size: int) -> bytes:
        """For the parser, which reads on only when all of its events have been taken."""
        if not size:
            return b""
        if self._first is not None:
            self._first = None
        elif self._inside or not self.piece.endswith("\n"):
            self.piece = next(self._pieces, "")
        else:
            return b""
        return for_json(self.piece).encode(errors="replace")

    def _parse(self) -> Iterator[tuple[str, Any]]:
        try:
            yield from ijson.basic_parse(self, multiple_values=True)
        except (ijson.JSONError, ValueError, ArithmeticError):
            self.broken = True

    def _container(self, start: str, path: str, depth: int) -> Any:
        is_map, name, reduced, held_before = start == "start_map", "", None, self._held
        items: Any = {} if is_map else []
        for event, value in self._events:
            if event == "map_key":
                name = value
                continue
            if event in _ENDS:
                break
            if event in _STARTS:
                if depth >= _MAX_DEPTH:
                    self.broken, self._events = True, iter(())
                if not self.broken:
                    value = self._container(event, f"{path}.{name}" if is_map else path, depth + 1)
            if is_map:
                items[name] = value
            else:
                items.append(value)
            self._held += 1
            if self._held - held_before > _MAX_VALUES:
                reduced = self._reduce(path, items, reduced)
                items, self._held = type(items)(), held_before
            if self.broken:
                break
        if reduced is None:
            return items
        self._held = held_before
        return self._reduce(path, items, reduced)
