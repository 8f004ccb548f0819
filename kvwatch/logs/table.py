"""Tells the rows of a CSV export from other lines, which may come before, between and after."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvwatch.logs import files

if TYPE_CHECKING:
    from _csv import Reader

_COLUMN_NAME = re.compile(r"(?:[^\W\d]|[@$#])[\w@$#./() -]{0,100}|")
_DELIMITERS = ",;\t"


@dataclass
class Row:
    # A quoted cell may span lines.
    lines: list[str]
    # By column. None if it is no row of the table.
    cells: dict[str, str] | None = None
    # Whether its quotes do not match.
    broken: bool = False


@dataclass
class Table:
    header: list[str]
    delimiter: str

    @classmethod
    def headed_by(cls, line: str) -> "Table | None":
        for delimiter in _DELIMITERS:
            names = [name.strip('" ') for name in line.rstrip("\r\n").split(delimiter)]
            if sum(map(bool, names)) > 1 and all(map(_COLUMN_NAME.fullmatch, names)):
                csv.field_size_limit(files.MAX_LINE_CHARS)
                return cls(names, delimiter)
        return None

    def irregular(self, lines: list[str], start: int) -> set[int]:
        """The places, from `start` on, of the lines that are not one whole row each."""
        places: set[int] = set()
        reader, names = self._reader(lines[start:]), set(self.header) - {""}
        while (first := start + reader.line_num) < len(lines):
            try:
                cells = next(reader)
            except csv.Error:
                cells = []
            end = start + reader.line_num
            if end > first + 1 or len(cells) != len(self.header) or names.issubset(cells):
                places.update(range(first, end))
        return places

    def _reader(self, lines: Iterable[str]) -> "Reader":
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)

    def row(self, line: str, following: Iterator[str]) -> Row:
        row = Row([line])

        def more() -> Iterator[str]:
            for text in following:
                row.lines.append(text)
                yield text

        lines, width = itertools.chain([line], more()), len(self.header)
        try:
            cells = next(self._reader(lines))
        except csv.Error:
            row.broken = True
            return row
        if sorted(cells) == sorted(self.header):  # a second export, perhaps in another order
            self.header = cells
        if len(cells) >= width and not any(cells[width:]):
            # Columns may share a name, or have none.
            names = (
                name if self.header.count(name) == 1 else str(place)
                for place, name in enumerate(self.header)
            )
            row.cells = dict(zip(names, cells, strict=False))
        return row
