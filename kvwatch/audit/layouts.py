"""The ways in which JSON spells a record or a list of them, other than as an object or an array."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kvwatch.audit import fields

_LABELS = ("key", "name", "field", "Key", "Name")
_VALUES = ("value", "Value")
_TYPE = re.compile(r"[a-z]+Value|\$[a-zA-Z]+|N|S|BOOL")
_ID = re.compile(r"\d")


def from_pairs(items: list[Any]) -> dict[str, Any] | None:
    """`[{"key": "a", "value": 1}]` as `{"a": 1}`."""
    first = items[0] if items else None
    if type(first) is not dict or len(first) > 3:
        return None
    label = next((name for name in _LABELS if name in first), None)
    held = next((name for name in _VALUES if name in first), None)
    if not (label and held) or not all(type(i) is dict and label in i for i in items):
        return None
    pairs = {str(item[label]): _untyped(item.get(held)) for item in items}
    # Where the values are whole records, the list is of those.
    is_records = len(pairs) < len(items) or all(type(v) is dict for v in pairs.values())
    return None if is_records else pairs


def is_keyed(document: dict[str, Any]) -> bool:
    """Records under their ids, as in `{"req-1": {...}, "req-2": {...}}`."""
    return len(document) > 1 and all(type(v) is dict and _ID.search(k) for k, v in document.items())


def rewrite(document: dict[str, Any]) -> bool:
    """Puts what it spells in another way into plain form. True if there was any."""
    objects, is_changed = [document], False
    for holder in objects:
        # A search engine gives each field as a list, though it has one value.
        is_boxed = all(type(v) is list and len(v) == 1 for v in holder.values())
        for key, value in holder.items():
            if is_boxed and type(value[0]) not in (dict, list):
                holder[key], is_changed = value[0], True
            elif type(value) is str and fields.read_name((key,)).field == fields.USAGE:
                with contextlib.suppress(ValueError, RecursionError):
                    holder[key], is_changed = json.loads(value), True
            elif type(value) is list and (pairs := from_pairs(value)):
                holder[key], is_changed = pairs, True
            elif type(value) is dict and is_keyed(value):
                holder[key], is_changed = list(value.values()), True
            elif type(value) is dict and _untyped(value) is not value:
                holder[key], is_changed = _untyped(value), True
            elif key == "MESSAGE" and type(value) is list and _is_bytes(value):
                holder[key], is_changed = bytes(value).decode(errors="backslashreplace"), True
            elif type(value) is dict:
                objects.append(value)
    return is_changed


def may_be_one_thing(items: list[Any]) -> bool:
    """A row, a record's pairs or a table's columns, which mean nothing in parts."""
    is_row = not any(type(item) in (dict, list) for item in items)
    return is_row or bool(from_pairs(items) or column_names(items))


def column_names(items: list[Any]) -> list[str] | None:
    """The names, if `items` could describe a table's columns."""
    names = [item.get("name", item.get("text")) if type(item) is dict else item for item in items]
    return list(map(str, names)) if names and all(type(n) is str for n in names) else None


def as_records(rows: Iterable[Any], names: list[str]) -> Iterator[Any]:
    for row in rows:
        is_row = type(row) is list and len(row) == len(names)
        yield dict(zip(names, row, strict=True)) if is_row else row


def from_columns(document: dict[str, Any]) -> list[dict[str, Any]]:
    """`{"a": [1, 2], "b": [3, 4]}` as two records, and the same with a key for each row."""
    kinds = {type(column) for column in document.values()}
    if kinds == {dict} and len({tuple(column) for column in document.values()}) == 1:
        columns = [list(column.values()) for column in document.values()]
    elif kinds == {list} and len({len(column) for column in document.values()}) == 1:
        columns = list(document.values())
    else:
        return []
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_bytes(items: list[Any]) -> bool:
    """journald exports a line that has colour in it so."""
    return all(type(item) is int and 0 <= item < 256 for item in items)


def _untyped(value: Any) -> Any:
    """`{"intValue": "5"}` as `"5"`."""
    if type(value) is dict and len(value) == 1 and _TYPE.fullmatch(next(iter(value))):
        return next(iter(value.values()))
    return value
