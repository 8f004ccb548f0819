"""Finds what a line of text holds, whatever a collector or a logger has put before it.

A line of `name=value` pairs, as in SGLang's text format, is cut short in places and quotes the
prompt. It is split into tokens, so that nothing inside a string can pass for a field.
"""

import ast
import contextlib
import csv
import json
import re
import warnings
from typing import Any, NamedTuple

from kvwatch.audit import sglang_text
from kvwatch.logs.files import for_json

_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_TOKEN = re.compile(
    rf"(?P<string>{_STRING})(?P<is_key>: ?)?|(?P<name>[A-Za-z_][\w.-]*)(?:=(?! )|(?<=okens): )"
    r"|\[[-\d, ]*\]|(?P<open>[(\[{])|(?P<close>[)\]}])"
    r"|(?P<word>[\w.+/@-]+(?:[,:]\d[\w.+-]*|(?<!\bb)'[^\W\d]+)*)|(?P<unclosed>['\"])"
)
_CONSTANTS = {"None": None, "True": True, "False": False}
_LONGEST_VALUE = 10_000
_DEEPEST = 100
_SGLANG = (sglang_text.FINISHED, sglang_text.RECEIVED, sglang_text.RECEIVED_AS_SENT)
START = re.compile(r"""\{\s*(?:"|$)|\[\s*(?:\{\s*(?:"|$)|\[\s*["{\[]|"|$)|""" + "|".join(_SGLANG))
_COUNT = re.compile(
    r"(?<!max_)(?:(?:prompt|input)[_. -]?tokens?(?:_?count)?|tokens?[_.]?(?:in|input|prompt))"
    r"[\\\"']*\s*[:=]"
    r"|[,;\t]prompt_tokens\b|^prompt_tokens[,;\t]|\d (?:prompt|input) tokens",
    re.IGNORECASE,
)
# A usage that is a number is one of memory or the like.
_OF_A_REQUEST = re.compile(
    r"""\b(?:status(?:_code)?|req(?:uest)?_id)(?:=|': )|\busage(?:=|': )(?!-?\d)"""
)
# What is left of a record that lost its start.
_TAIL = re.compile(r'":\s*[\d"{\[tfn]|[\d"}\]]\}[\s,]*$')
_IN_CELL = re.compile(r'(?:^|([,;\t|]))"[^"]*$')
# As a traceback quotes it.
_CODE = re.compile(r"(= |\()[{\[]$|[\w)\]]\[$")
_BETWEEN = re.compile(r"[\s,\x1e\ufeff]*")
_CUT = "it is not a whole record"
_RUNS_ON = "it seems to run on into another line"
decode = json.JSONDecoder().raw_decode


def parse(text: str) -> dict[str, Any] | None:
    """None if the line was cut off, or runs on into another."""
    root: dict[str, Any] = {}
    nests: list[Any] = [root]
    key = ""
    for token in _TOKEN.finditer(text):
        nest = nests[-1]
        if token["unclosed"] or len(nests) > _DEEPEST:
            return None
        if token["is_key"] or token["name"]:
            key = token["name"] or token["string"][1:-1]
            if (nest is root and key in root) or (token["name"] == "obj" and root):
                return None
        elif token["close"]:
            if nest is root:
                return None
            nests.pop()
            key = ""
        elif token["open"]:
            nests.append([] if token["open"] == "[" else {})
            if isinstance(nest, list):
                nest.append(nests[-1])
            elif key or nests[-1] == {}:
                nest[key or "_" * len(nest)] = nests[-1]
            key = ""
        elif key and not text.startswith("(", token.end()):  # not a class's name
            if isinstance(nest, dict):
                nest[key] = _value(token)
            key = ""
    return root if len(nests) == 1 else None


def _value(token: re.Match[str]) -> Any:
    if token["word"]:
        return _CONSTANTS.get(token["word"], token["word"])
    if token["string"] and len(token["string"]) < _LONGEST_VALUE:
        if "\\" not in token["string"]:
            return token["string"][1:-1]
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an unknown escape
            return ast.literal_eval(token["string"])
    return None


class Payload(NamedTuple):
    prefix: str = ""
    documents: tuple[Any, ...] = ()
    # Why some of the line could not be read.
    damage: str = ""
    # Where a JSON document begins that does not end in this line.
    open_at: int | None = None


def read(line: str) -> Payload | None:
    """None for text that shows no sign of a record."""
    if line.startswith(('"{\\"', '"[')) and (quoted := _quoted(line)):
        return quoted
    start = START.search(line)
    if not start:
        return _pairs(line)
    prefix = line[: start.start()]
    if '"' in prefix and (cells := _cells(line, prefix)):
        return Payload(prefix, (cells,))
    if start[0] == sglang_text.FINISHED:
        parsed = parse(line[start.start() :])
        if not (parsed and "out" in parsed):
            return Payload(damage="it is cut off")
        # Inside a cut prompt, the next line's quotes can happen to pair up.
        return Payload(prefix, (parsed,), _RUNS_ON * (line.count(sglang_text.FINISHED) > 1))
    if start[0] in _SGLANG:
        # A request's start is passed over, so nothing that ran into it may be.
        if (
            line.rstrip().endswith("}}")
            and "'meta_info': {" in line
            and sglang_text.FINISHED in line
        ):
            return Payload(damage=_RUNS_ON)
        request_id = start[0] == sglang_text.RECEIVED and sglang_text.received_id(line)
        return Payload(prefix, ({"event": "request.received", "rid": request_id or None},))
    if _COUNT.search(prefix) or _OF_A_REQUEST.search(prefix) or prefix.endswith(("'", '="')):
        return _pairs(line)
    if '":' in prefix or ("{" in prefix.replace("{}", "") and "}" not in prefix):
        return Payload(damage=_CUT)
    payload = _json(line, start.start())
    return None if payload.open_at and _CODE.search(line[: start.start() + 1][-3:]) else payload


def _json(line: str, start: int) -> Payload:
    prefix, text = line[:start], for_json(line[start:])
    documents: list[Any] = []
    at = 0
    while at < len(text) and text[at] in "{[":
        try:
            document, end = decode(text, at)
        except (ValueError, RecursionError):
            if documents and not START.match(text, at):
                break
            return Payload(prefix, tuple(documents), _CUT, None if documents else start)
        documents.append(document)
        at = _BETWEEN.match(text, end).end()  # type: ignore[union-attr]
    rest = text[at:]
    has_more = START.search(rest) or _COUNT.search(rest) or _TAIL.search(rest) or rest[:1] == "}"
    if has_more and (pairs := _pairs(rest)) and not pairs.damage and not START.search(rest):
        return Payload(prefix, (*documents, *pairs.documents))
    return Payload(prefix, tuple(documents), _CUT if has_more else "")


def _pairs(line: str) -> Payload | None:
    has_count = _COUNT.search(line)
    if has_count or _OF_A_REQUEST.search(line):
        is_json = '":' in line.replace('\\":', "") and "={" not in line
        is_tail = is_json or (_TAIL.search(line) and "{" not in line)
        if not is_tail and (parsed := parse(line)):
            return Payload(line[:100], (parsed,))
        return Payload(damage=_CUT) if has_count or is_tail else None
    return Payload(damage=_CUT) if _TAIL.search(line) and "{" not in line else None


def _quoted(line: str) -> Payload | None:
    """A JSON string, as `jq` prints one."""
    try:
        return Payload("", (json.loads(line),))
    except ValueError:
        return Payload(damage=_CUT) if line[1] == "{" else None


def _cells(line: str, prefix: str) -> list[str] | None:
    """The row, if the payload is inside a quoted cell of a table that has no header."""
    if prefix.count('"') % 2 == 0 or not (cell := _IN_CELL.search(prefix[-1000:])):
        return None
    try:
        return next(csv.reader([line], delimiter=cell[1] or ",", strict=True))
    except csv.Error:
        return None
