"""Reads a CSV export: any usual delimiter, with titles, blank rows and totals around the data."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvwatch.audit import fields
from kvwatch.audit.exposure import Exposure
from kvwatch.audit.fields import Fields
from kvwatch.core.errors import InputError
from kvwatch.logs.files import MAX_LINE_CHARS

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 20_000
_TOTAL = re.compile(r"\W*(grand |sub-?)?(totals?|sum)\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    # Counted from 1.
    line: int
    delimiter: str
    names: list[str]

    @property
    def paths(self) -> tuple[fields.Path, ...]:
        return tuple((name,) for name in self.names)


def find_header(head: Sequence[str], finder: Fields) -> Header | None:
    """The first line that has a column of prompt tokens."""
    for number, line in enumerate(head, 1):
        if len(line) > _LONGEST_HEADER or "\0" in line or re.search(r"""\{["']|=\{|\($""", line):
            continue
        splits = [Header(number, delimiter, _split(line, delimiter)) for delimiter in _DELIMITERS]
        # Only the right delimiter parts the columns.
        header = max(splits, key=lambda split: (len(finder.locate(split.paths)), len(split.names)))
        if fields.TOKENS in finder.locate(header.paths):
            return header
    return None


def read(
    lines: Iterable[str], header: Header, finder: Fields, exposure: Exposure, file: str
) -> None:
    """`lines` are those after the header."""
    paths, width, limit = header.paths, len(header.names), exposure.limit
    at = _count_column(header, finder, file)
    csv.field_size_limit(MAX_LINE_CHARS)
    # Strict, as a stray quote would otherwise swallow the rows after it without a word.
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    short, done = 0, 0
    try:
        while True:
            try:
                for row in reader:
                    began, done = done, reader.line_num
                    if len(row) == width and (cell := row[at]).isdecimal():
                        if len(cell) < 20 and int(cell) < limit and done - began == 1:
                            short += 1
                            continue
                    elif not "".join(row).strip():
                        continue
                    line = header.line + began + 1
                    if any(cell.strip() for cell in row[width:]):
                        exposure.cannot_read(file, line, "it has more cells than the header")
                    elif not _is_furniture(row, header):
                        exposure.add(finder.pick(paths, row), file, line)
                return
            except csv.Error:
                began, done = done, reader.line_num
                why = "its quotes are not valid CSV"
                exposure.cannot_read(file, header.line + began + 1, why, done - began)
    finally:
        exposure.records += short


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _count_column(header: Header, finder: Fields, file: str) -> int:
    located = finder.locate(header.paths)
    if missing := [field for field in finder.given if field not in located]:
        raise InputError(f"{file} has no column {finder.given[missing[0]]!r}")
    first, *others = located[fields.TOKENS]
    names = [name.strip().casefold() for name in header.names]
    if any(names[other] == names[first] for other in others):
        raise InputError(f"{file} has two columns named {header.names[first]!r}; rename one")
    return first


def _is_furniture(row: list[str], header: Header) -> bool:
    """A header repeated where files were joined, a row of totals, or a comment."""
    cells = [cell.strip().lstrip("\ufeff") for cell in row]
    first, *rest = [cell for cell in cells if cell] or [""]
    if cells == [name.strip() for name in header.names] or (first.startswith("#") and not rest):
        return True
    # A tenant may be called Total, but then its row has a time or an id too.
    return bool(_TOTAL.fullmatch(first)) and all(re.fullmatch(r"[\d.,' \xa0]+", c) for c in rest)
