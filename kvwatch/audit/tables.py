"""Reads a CSV export: any usual delimiter, with titles, blank rows and totals around the data."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kvwatch.audit import fields, payloads, values
from kvwatch.audit.documents import Documents
from kvwatch.audit.exposure import Exposure
from kvwatch.audit.records import Record
from kvwatch.audit.shapes import Shape
from kvwatch.core.messages import InputError
from kvwatch.logs.files import MAX_LINE_CHARS

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 20_000
_NO_NAME = re.compile(r"""\{["']|=\{|\($|\w=\w|"\s*:|\0""")
# How a line of JSON, or of SGLang's log, begins.
_RECORD = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))|\[\d{4}-\d\d-\d\d [^],;|\t]+\] [^,;|\t]')
_COLUMN_NAME = re.compile(r"[^\d\s{\[][^{:]{0,60}")
_TOTAL = re.compile(r"\W*(grand |sub-?)?(totals?|sum)\W*(\(.*\))?", re.IGNORECASE)
_NUMBER = re.compile(r"\d[\d.,' \xa0]*")
_AMOUNT = re.compile(r"[^\w\s]?\s?\d[\d.,' \xa0]*(?:[^\w\s]|[A-Z]{3}|m?s)?|-")
_CAPTION = re.compile(r"\W{0,3}[^\W\d]+\W? \S")
# A comment, or the rules and the row count that database clients print.
_DECORATION = re.compile(r"#.*|```\w*|[-+=:| ]+|\(\d+ rows?\)|\d+ rows? in set.*|sep=.?")


class Header(NamedTuple):
    # Counted from 1.
    line: int
    delimiter: str
    names: list[str]
    # Else its cells hold the records.
    has_count: bool


def find_header(head: Sequence[str], columns: Mapping[str, str]) -> Header | None:
    """The first line that has a column of prompt tokens, unless it is a scrap among records."""
    csv.field_size_limit(MAX_LINE_CHARS)
    for number, line in enumerate(head, 1):
        if _RECORD.match(line):
            break
        if header := _counting_header(line, number, columns):
            return None if any(map(_RECORD.match, head[number : number + 1])) else header
    return _header_of_cells(head)


def _counting_header(line: str, number: int, columns: Mapping[str, str]) -> Header | None:
    if len(line) > _LONGEST_HEADER or _NO_NAME.search(line) or line.startswith("# "):
        return None
    splits = {delimiter: _split(line, delimiter) for delimiter in _DELIMITERS}
    located = {
        d: fields.locate([(name,) for name in names], columns) for d, names in splits.items()
    }
    # Only the right delimiter parts the columns.
    best = max(splits, key=lambda d: (len(located[d]), len(splits[d])))
    places = located[best].get(fields.TOKENS)
    # A title may speak of prompt tokens too.
    is_title = sum(map(bool, splits[best])) == 1 and len(line.split()) > 2 and not columns
    return Header(number, best, splits[best], True) if places and not is_title else None


def _header_of_cells(head: Sequence[str]) -> Header | None:
    """A first line of names over rows as wide, as when a log service exports its lines."""
    if len(head) < 2 or len(head[0]) > _LONGEST_HEADER or _NO_NAME.search(head[0]):
        return None
    delimiter = max(_DELIMITERS, key=head[0].count)
    names = _split(head[0], delimiter)
    is_names = all(_COLUMN_NAME.fullmatch(name) and name.count(" ") < 4 for name in names if name)
    is_table = (len(names) > 1 or head[1].startswith('"')) and not head[1].startswith(("{", "[2"))
    try:
        is_as_wide = len(next(_reader(head[1:], delimiter))) == len(names)
    except csv.Error:
        is_as_wide = True  # the row is longer than the head
    return Header(1, delimiter, names, False) if is_names and is_table and is_as_wide else None


class Table:
    def __init__(
        self, header: Header, documents: Documents, exposure: Exposure, columns: Mapping[str, str]
    ) -> None:
        self._documents, self._exposure, self._columns = documents, exposure, columns
        self._blank_line = 0
        self._use(header)

    def read(self, lines: Iterator[str]) -> None:
        for number, line in enumerate(itertools.islice(lines, self._header.line - 1), 1):
            self._documents.line = number
            self._take_title(line)
        next(lines)
        exposure, documents = self._exposure, self._documents
        limit, is_narrowed, short = exposure.limit, exposure.scope.is_narrowed, 0
        shape, width, at = self._quick_way()
        for number, row, written in self._rows(lines):
            if row and len(row) == width and written[-1][-1] in "\r\n":
                if at is None:
                    tokens = shape.short_length(row, limit)
                else:
                    cell = row[at]
                    tokens = int(cell) if cell.isdecimal() and len(cell) < 20 else 0
                if 0 < tokens < limit:
                    self._sum += tokens
                    if is_narrowed:
                        exposure.add_short(Record(shape, row))
                    else:
                        short += 1
                    continue
            documents.line = number
            if row and len(row) == len(shape.paths) and written[-1][-1] in "\r\n":
                if documents.take_known_refusal(shape, row):
                    continue
                if not self._header.has_count and '"{' in written[0]:  # so it is no title or sum
                    self._take_cells(row)
                    continue
            if row is None:
                self._documents.cannot_read("its quotes are not valid CSV")
            else:
                self._take(row, written[0], is_ended=written[-1].endswith(("\r", "\n")))
            shape, width, at = self._quick_way()
        exposure.records += short

    def _quick_way(self) -> tuple[Shape, int, int | None]:
        """The rows that need no closer look: their shape, width and only count."""
        shape = self._shape
        width = len(shape.paths) if shape.is_reported else -1
        return shape, width, shape.counts[0] if len(shape.counts + shape.totals) == 1 else None

    def _use(self, header: Header) -> None:
        names = [name.strip().lstrip("\ufeff#") for name in header.names]
        self._header = header
        # The tokens of this table's rows, and of those above its last subtotal.
        self._sum = self._summed = 0
        self._shape = Shape([(name,) for name in names], [str] * len(names), self._columns)
        if not header.has_count:
            return
        file, located = self._documents.place.file, self._shape.places
        if missing := [field for field in self._columns if field not in located]:
            raise InputError(f"{file} has no column {self._columns[missing[0]]!r}")
        count = names[located[fields.TOKENS][0]]
        if [name.casefold() for name in names].count(count.casefold()) > 1:
            raise InputError(f"{file} has two columns named {count!r}; rename one")

    def _take_title(self, line: str) -> None:
        """Rows may have been sorted above their header, or belong to another table."""
        row = _split(line[:_LONGEST_HEADER], self._header.delimiter)
        cells = [cell.strip() for cell in row if cell.strip()]
        is_data = len(cells) > 2 or len(cells) == len(self._header.names)
        if payloads.read(line) or (is_data and any(map(_NUMBER.fullmatch, cells))):
            self._documents.cannot_read("it is data above the header")

    def _take(self, row: list[str], line: str, *, is_ended: bool) -> None:
        shape, width = self._shape, len(self._shape.paths)
        if _is_decoration(row):
            self._blank_line = self._documents.line
            return
        if self._is_total(row) or self._is_caption(row):
            return
        if _may_be_header(row) and (header := _counting_header(line, 0, self._columns)):
            self._use(header)
        elif [cell.strip().lstrip("\ufeff") for cell in row] == [p[0] for p in shape.paths]:
            pass
        elif any(cell.strip() for cell in row[width:]):
            self._documents.cannot_read("it has more cells than the header")
        elif len(row) < width and not (is_ended and self._may_end_after(len(row))):
            self._documents.cannot_read(
                "it has fewer cells than the header, so it is cut off or shifted"
            )
        else:
            record = Record(shape, (row + [""] * width)[:width])
            of_a_request = (fields.TOKENS, fields.TENANT, fields.MODEL, fields.STATUS)
            is_log_line = record.filled(fields.MESSAGE) and not any(
                map(record.filled, of_a_request)
            )
            if is_log_line or not self._header.has_count:
                self._take_cells(record.row)
            else:
                self._sum += self._documents.take_record(record, is_row=True)
            if not is_ended and width - 1 in shape.counts and not line.endswith('"'):
                self._exposure.remarks.append(
                    f"{self._documents.place.file} ends in a token count, with no line end. If it"
                    " is a download, see that it was not cut there."
                )

    def _take_cells(self, row: Sequence[str]) -> None:
        cells = zip(self._shape.paths, row, strict=True)
        self._documents.take_object({name: c for (name,), c in cells if values.text(c)})

    def _is_total(self, row: list[str]) -> bool:
        first, *rest = [cell.strip() for cell in row if cell.strip()]
        if not all(map(_AMOUNT.fullmatch, rest)):
            return False
        is_named, is_as_wide = bool(_TOTAL.fullmatch(first)), len(row) == len(self._shape.paths)
        # A tenant may be called Total, but then its row is full and is not the others' sum.
        if not is_as_wide or (is_named and len(rest) + 1 < len(row)):
            return is_named
        record = Record(self._shape, row)
        # Under any other name, a sum shows by having no time or status where the table has them.
        if not is_named and (
            not {fields.TIME, fields.STATUS} & self._shape.places.keys()
            or any(map(values.verdict, record.all(fields.STATUS)))
            or any(re.search(r"\d", time) for time in record.all(fields.TIME))
        ):
            return False
        length = record.length
        is_sum = not isinstance(length, str) and length.value in (
            self._sum,
            self._sum - self._summed,
        )
        self._summed = self._sum if is_sum else self._summed
        return is_sum

    def _is_caption(self, row: list[str]) -> bool:
        """A footnote or the next table's title: words alone in their row, under a blank one."""
        return (
            self._header.has_count
            and self._blank_line == self._documents.line - 1
            and not any(cell.strip() for cell in row[1:])
            and bool(_CAPTION.match(row[0]))
            and not (payloads.read(row[0]) or any(d in row[0] for d in ";\t|"))
        )

    def _may_end_after(self, cells: int) -> bool:
        """Some programs leave out empty cells at a row's end."""
        places = self._shape.places
        needed = (fields.TOKENS, fields.CACHED, fields.CACHE_WRITTEN, fields.OUTPUT, fields.STATUS)
        last = max((at for field in needed for at in places.get(field, ())), default=0)
        return self._header.has_count and last < cells and cells - 1 not in self._shape.counts

    def _rows(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str] | None, list[str]]]:
        """Each row, its first line's number and its lines. None stands for what is no valid CSV."""
        taken: list[str] = []
        number = self._header.line + 1

        def feed(again: list[str]) -> Iterator[str]:
            for line in itertools.chain(again, lines):
                taken.append(line)
                yield line

        again: list[str] = []
        while True:
            header = self._header
            try:
                for row in _reader(feed(again), header.delimiter):
                    yield number, row, taken
                    number += len(taken)
                    taken.clear()
                    if self._header is not header:
                        break
                else:
                    return
                again = []
                continue
            except csv.Error:
                # A stray quote has swallowed the lines after it. The last may begin a sound row of
                # several lines. The others are tried one by one, which keeps the time linear.
                swallowed, again = taken[1:-1], taken[1:][-1:]
                taken.clear()
            yield number, None, []
            for offset, line in enumerate(swallowed, 1):
                yield number + offset, _whole_row(line, header), [line]
            number += 1 + len(swallowed)


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    # Strict, as a stray quote would otherwise swallow the rows after it without a word.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _whole_row(line: str, header: Header) -> list[str] | None:
    """With too few cells, it is more likely part of a prompt."""
    try:
        row = next(_reader([line], header.delimiter))
    except csv.Error:
        return None
    return row if len(row) in (0, len(header.names)) else None


def _split(line: str, delimiter: str) -> list[str]:
    line = line.replace("\0", "")
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _may_be_header(row: list[str]) -> bool:
    """Of another table, where files were joined. A row of data has a number or a time."""
    return not any(values.text(cell)[:1].isdigit() for cell in row)


def _is_decoration(row: list[str]) -> bool:
    first, *rest = [cell.strip() for cell in row if cell.strip()] or ["-"]
    return bool(_DECORATION.fullmatch(first)) and not any(cell.strip("-+=: ") for cell in rest)
