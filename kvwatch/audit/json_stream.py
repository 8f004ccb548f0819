"""Reads a JSON document that is too large to hold, or that is damaged, as far as it goes."""

import decimal
import json
import re
from typing import Any

import ijson

from kvwatch.audit import layouts
from kvwatch.audit.documents import Documents, Taken, count_items
from kvwatch.core.messages import InputError
from kvwatch.logs.files import MAX_LINE_CHARS, for_json

# An array that is longer than this is read in parts.
HELD_CHARS = 1 << 20
_HELD_WHOLE_CHARS = 16 << 20
# Small enough that what is built of it is let go before the garbage collector has to trace it.
_PIECE_BYTES = 1 << 14
_MAX_DEPTH = 200
# Python writes these and reads them back, but they are not JSON.
_NOT_FINITE = re.compile(r"(?<=[:,\[\s])(?:NaN|-?Infinity)(?=\s*[,\]}])")
_BETWEEN_OBJECTS = re.compile(r'\},\s*\{\s*"[^"]{1,80}"')
_HALF_CHARACTER = re.compile(r"(?<!\\u[dD][89abAB]..)\\u[dD][c-fC-F]..")


class JsonStream:
    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._events = ijson.sendable_list()
        self._parser = ijson.basic_parse_coro(self._events, multiple_values=True)
        self._whole: list[Any] = []
        # The open arrays and objects, outermost first, each with its key in the one before.
        self._nests: list[Any] = [self._whole]
        self._keys: list[Any] = [None]
        self._key: Any = None
        # The same as they were after each earlier `feed`, with how much had been fed by then.
        self._opened: list[tuple[Any, int]] = []
        self._fed = 0
        self._ended_an_item = False
        self._waiting: list[str] = []
        self._waiting_chars = self._token_chars = 0

    @property
    def is_open(self) -> bool:
        return len(self._nests) > 1 or bool(self._waiting_chars)

    def feed(self, text: str) -> bool:
        """False where the document is damaged. What came before the damage has been taken."""
        self._waiting.append(text)
        self._waiting_chars += len(text)
        if self._waiting_chars + self._token_chars > MAX_LINE_CHARS:
            raise InputError("the log has a JSON value longer than the limit of 64 Mi characters")
        # The parser starts an unfinished string over each time, so it gets ever larger pieces.
        if self._waiting_chars < self._token_chars and not text.endswith("\n"):
            return True
        text = "".join(self._waiting)
        # Each piece ends where it cannot part an escape or a word.
        end = len(text) if text.endswith(("\n", "\r")) else text.rfind(",") + 1
        self._waiting, self._waiting_chars = [text[end:]], len(text) - end
        if not end:
            self._token_chars = max(self._token_chars, len(text) // 2)
        return not end or self._parse(text[:end])

    def close(self) -> bool:
        """False if the document is cut off. Its whole records are taken all the same."""
        rest, self._waiting, self._waiting_chars = "".join(self._waiting), [], 0
        if rest and not self._parse(rest):
            return False
        self._let_go(everything=True)
        return not self.is_open

    def _parse(self, text: str) -> bool:
        # One letter is found far sooner than a word.
        if ("N" in text and "NaN" in text) or ("I" in text and "Infinity" in text):
            text = _NOT_FINITE.sub("null", f" {text}" if text[0] in "NI-" else text)
        if "\\" in text:
            text = _HALF_CHARACTER.sub(r"\\ufffd", for_json(text))
        first = _BETWEEN_OBJECTS.search(text, 0, _PIECE_BYTES)
        last = text.rfind(first[0]) if first else 0
        if not first or last <= first.end():
            return self._send(text)
        if not (self._send(text[: first.start()]) and self._send("},")):
            return False
        is_taken = self._ended_an_item and self._take_items(text[first.start() + 2 : last + 1])
        return self._send(text[last + 2 if is_taken else first.start() + 2 :])

    def _take_items(self, text: str) -> bool:
        """Whole items of a long array go past the parser, as `json` builds them much faster."""
        array = self._nests[-1]
        if not (type(array) is list and array and type(array[0]) is Taken):
            return False
        try:
            array += json.loads(f"[{text}]", parse_float=decimal.Decimal)
        except (ValueError, RecursionError, ArithmeticError):
            return False
        self._fed += len(text)
        self._let_go(everything=False)
        return True

    def _send(self, text: str) -> bool:
        content, is_sound = text.encode(errors="replace"), True
        step = max(_PIECE_BYTES, self._token_chars)
        for start in range(0, len(content), step):
            piece = content[start : start + step]
            try:
                self._parser.send(piece)
            except (ijson.JSONError, ValueError, ArithmeticError):
                is_sound = False
            self._fed += len(piece)
            self._token_chars = 0 if self._events else self._token_chars + len(piece)
            self._ended_an_item = bool(self._events) and self._events[-1][0] == "end_map"
            is_sound &= self._build()
            self._events.clear()
            self._let_go(everything=not is_sound)
            if not is_sound:
                break
        return is_sound

    def _build(self) -> bool:
        nests, keys, key = self._nests, self._keys, self._key
        nest = nests[-1]
        # `key` is None exactly while `nest` is an array.
        for event, value in self._events:
            if event == "map_key":
                key = value
            elif value is not None or event == "null":
                if key is None:
                    nest.append(value)
                else:
                    nest[key] = value
            elif event == "start_map" or event == "start_array":
                inner: Any = {} if event == "start_map" else []
                if key is None:
                    nest.append(inner)
                else:
                    nest[key] = inner
                nests.append(inner)
                keys.append(key)
                nest, key = inner, None
            else:
                nests.pop()
                nest, key = nests[-1], keys.pop()
        self._key = key
        return len(nests) < _MAX_DEPTH

    def _let_go(self, *, everything: bool) -> None:
        """Hands over the whole documents, and the whole items of arrays that have grown long."""
        nests = self._nests[:_MAX_DEPTH]
        for _ in range(len(self._whole) - (len(nests) > 1)):
            self._documents.take(self._whole.pop(0))
        since = {id(nest): fed for nest, fed in self._opened}
        self._opened = [(nest, since.get(id(nest), self._fed)) for nest in nests]
        way: list[Any] = []
        holder: dict[str, Any] = {}
        for depth, (nest, fed) in enumerate(self._opened[1:], 1):
            has_open_item = depth + 1 < len(nests)
            is_due = everything or self._fed - fed >= HELD_CHARS
            if type(nest) is dict:
                holder = holder or nest
                if is_due and layouts.is_keyed(nest):
                    whole = [nest.pop(key) for key in list(nest)[: -1 if has_open_item else None]]
                    self._documents.take_streamed(whole, Taken(), way, {})
                way += self._keys[depth + 1 : depth + 2]
                continue
            may_wait = not everything and self._fed - fed < _HELD_WHOLE_CHARS and len(nest) < 1000
            is_marked = bool(nest) and type(nest[0]) is Taken
            whole = nest[: len(nest) - has_open_item] if is_due and may_wait else []
            if is_due and (is_marked or not (may_wait and layouts.may_be_one_thing(whole))):
                self._let_go_items(nest, way, holder, has_open_item=has_open_item)
            way.append(count_items(nest) - 1)
            holder = {}

    def _let_go_items(
        self, array: list[Any], way: list[Any], holder: dict[str, Any], *, has_open_item: bool
    ) -> None:
        if not array or type(array[0]) is not Taken:
            array.insert(0, Taken())
        end = len(array) - has_open_item
        whole = array[1:end]
        del array[1:end]
        self._documents.take_streamed(whole, array[0], way, holder)
