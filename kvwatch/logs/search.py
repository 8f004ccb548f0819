"""Searches text, JSON, YAML or CSV for a program's lines, and notes where it is damaged."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence

from kvwatch.core.messages import InputError
from kvwatch.logs import files, skim, yaml_stream
from kvwatch.logs.json_stream import JsonStream
from kvwatch.logs.records import Line, Records, Wanted
from kvwatch.logs.table import Table

_PIECE_CHARS = 1 << 17
_JSON = re.compile(r'[\ufeff\0\x1e]*\s*(?:\{\s*(?:"|$)|(?:\[\s*){1,8}(?:[{"]|$))')
# Container runtimes cut a long line into parts, and mark all but the last with P.
_PART = re.compile(r"(.{0,300}?)\d{4}-\d\d-\d\dT\S{8,30} (stdout|stderr) ([PF])(?: |$)")
_RECORD_END = re.compile(r'["\d]\}+,?\s*$')
_DECODER = json.JSONDecoder(strict=False)
_HEADING = re.compile(r"==> (.{1,300}) <==\s*")
_HEADER_WITHIN_LINES = 20
_PART_SIGNS = (" stdout P", " stderr P")


def search(path: str, wanted: Wanted, take: Callable[[Line], None], encoding: str) -> list[str]:
    """Hands each line that is found to `take`. Returns what could not be read, if anything."""
    return _Search(path, wanted, take, encoding).run()


class _Search:
    def __init__(
        self, path: str, wanted: Wanted, take: Callable[[Line], None], encoding: str
    ) -> None:
        self._name, self._wanted, self._take = files.display_name(path), wanted, take
        self._records = Records(wanted, self._found)
        self._pieces = self._read(files.text(path, encoding=encoding))
        self._number = 1
        self._skim = skim.Skim(wanted)
        # Whether the next line begins a record, and so may be passed over.
        self._is_between_records = False
        # The first line of each kind of damage, and their count.
        self._damage: dict[str, tuple[int, int]] = {}
        self._heading = ""
        self._table: Table | None = None
        # Whether wanted words have come in a row of it, in a line of JSON, and in plain text.
        self._is_table = False
        self._is_json = False
        self._is_text = False
        self._begins_in_record = False
        self._parts: dict[tuple[str, str], list[str]] = {}
        self._parts_chars = 0

    def run(self) -> list[str]:
        problems = []
        try:
            self._pieces = yaml_stream.read(self._pieces, self._wanted.words, self._records.read)
            while piece := self._next_record():
                rest: str | None = piece.lstrip("\ufeff\0\x1e")
                while rest and _JSON.match(rest):
                    rest = self._json(rest)
                if rest:
                    self._line(self._whole(rest))
        except files.CutShortError as error:
            problems.append(str(error))
        for parts in self._parts.values():
            self._damaged("lacks its last part")
            self._records.read("".join(parts))
        if self._begins_in_record and self._is_json:
            self._damaged("lacks the beginning of its record", 1)
        if self._records.too_deep:
            problems.append("it holds JSON that is nested too deeply")
        return problems + [
            f"line {first} {why}" + (f", as do {count - 1} more" if count > 1 else "")
            for why, (first, count) in self._damage.items()
        ]

    def _read(self, blocks: Iterator[str]) -> Iterator[str]:
        """Lines with their endings. A very long one comes in pieces."""
        held, number = "", 1
        for block in itertools.chain(blocks, [None]):
            held += (block or "").replace("\xa0", " ")  # as text copied from a web page has
            # Among lines that end in LF, a CR is a progress bar's and starts no line.
            if "\n" not in held and (block is None or len(held) > _PIECE_CHARS):
                held = held.replace("\r", "\n")
            end = len(held) if block is None else held.rfind("\n") + 1
            if not end and len(held) > _PIECE_CHARS:
                end = len(held.rstrip("\\")) or len(held)  # an escape stays in one piece
            text, held, counted = held[:end], held[end:], 0
            for start, end in skim.spans(text, self._skim):
                number, counted = number + text.count("\n", counted, start), start
                yield from self._lines(text[start:end], number)
            number += text.count("\n", counted)

    def _next_record(self) -> str:
        self._is_between_records = not self._parts and self._number > _HEADER_WITHIN_LINES
        piece = next(self._pieces, "")
        self._is_between_records = False
        return piece

    def _lines(self, text: str, number: int) -> Iterator[str]:
        lines, at, needed = io.StringIO(text, newline="\n").readlines(), 0, None
        while at < len(lines):
            if self._is_between_records:
                needed = needed or iter(self._needed(lines, text, at))
                if (at := next((place for place in needed if place >= at), -1)) < 0:
                    return
            self._number = number + at
            yield lines[at]
            at += 1

    def _needed(self, lines: list[str], text: str, start: int) -> Sequence[int]:
        """The places of the lines that say something, or that may be damaged."""
        if text[-1] != "\n" or text.startswith("==> ") or text.rfind("\n==> ") >= 0:
            return range(start, len(lines))
        also = set(itertools.compress(itertools.count(), map(_JSON.match, lines)))
        also |= skim.holding(_PART_SIGNS, lines, text)
        if self._table:
            also |= self._table.irregular(lines, start)
        return self._skim.needed(lines, text, also)

    def _whole(self, piece: str) -> str:
        if piece[-1] == "\n":
            return piece
        pieces, length = [piece], len(piece)
        while pieces[-1][-1] != "\n" and (piece := next(self._pieces, "")):
            pieces.append(piece)
            self._limit(length := length + len(piece))
        self._limit(length)
        return "".join(pieces)

    def _limit(self, length: int) -> None:
        if length > files.MAX_LINE_CHARS:
            raise InputError(f"{self._name} has a line longer than the limit of 64 Mi characters")

    def _found(self, line: Line) -> None:
        if self._heading:
            line.fields["heading"] = self._heading
        self._take(line)

    def _damaged(self, why: str, number: int | None = None) -> None:
        first, count = self._damage.get(why, (number or self._number, 0))
        self._damage[why] = (first, count + 1)

    def _json(self, piece: str) -> str | None:
        """Returns a line that was taken, but is no part of the JSON."""
        is_wanted = self._wanted.words.search(piece)
        try:
            # A final comma is left by searching an array that has one item a line.
            document = _DECODER.decode(files.for_json(piece.rstrip(", \r\n")))
        except (ValueError, RecursionError):
            pass
        else:
            if is_wanted or skim.is_encoded(piece):
                self._is_json = True
                self._records.read(document)
            return None
        # A cut record must not take the next line for its last value.
        is_record = piece[:2] == '{"' and piece[-1] == "\n" and piece.rstrip()[-1] not in "[{,"
        first, more = self._number, iter(()) if is_record else self._pieces
        stream = JsonStream(piece, more, self._records.reduce)
        for document in stream.documents():
            self._records.read(document)
        if not stream.broken:
            return None
        # A program's own output may hold what only looks like JSON.
        if is_wanted or self._is_json or not self._is_text:
            self._damaged("begins JSON that is cut off or damaged", first)
        if stream.piece and stream.piece is not piece:
            return stream.piece
        if self._number == first and len(piece) < _PIECE_CHARS:
            self._records.read(piece)
        return None

    def _line(self, line: str) -> None:
        if self._number == 1:
            self._begins_in_record = bool(_RECORD_END.search(line[-20:]))
        if self._table and self._row(self._table, line):
            return
        if not self._is_text and self._number <= _HEADER_WITHIN_LINES and not self._is_table:
            self._table = Table.headed_by(line) or self._table
        if line.startswith("==> ") and (heading := _HEADING.fullmatch(line)):
            self._heading = heading[1]
        if (self._parts or " P " in line[:400]) and (part := _PART.match(line)):
            line = self._join(line.rstrip("\r\n"), part)
        if self._wanted.words.search(line):
            self._is_text = True
            self._records.read(line)

    def _join(self, line: str, part: re.Match[str]) -> str:
        """Empty while more parts are to come."""
        stream = (re.sub(r":\d+:$", ":", part[1]), part[2])
        parts = self._parts.setdefault(stream, [])
        parts.append(line[part.end() :] if parts else line)
        self._parts_chars += len(parts[-1])
        self._limit(self._parts_chars)
        if part[3] == "P":
            return ""
        line = "".join(self._parts.pop(stream))
        self._parts_chars -= len(line)
        return line

    def _row(self, table: Table, line: str) -> bool:
        """Whether it was taken as a row."""
        # A sentence can look like a header, and a program's line with commas like a row.
        if not self._is_table and table.delimiter == "," and ", " in line and '"' not in line:
            return False
        first, row = self._number, table.row(line, map(self._whole, self._pieces))
        if row.cells is not None:
            if any(map(self._wanted.words.search, row.lines)):
                self._is_table = True
                self._records.read(row.cells)
            return self._is_table
        ends_early = table.delimiter in line and line[-1] != "\n"
        if not (len(row.lines) > 1 or (self._is_table and (row.broken or ends_early))):
            return False
        self._damaged("begins a row that is cut off or damaged", first)
        for text in row.lines:
            self._records.read(text)
        return True
