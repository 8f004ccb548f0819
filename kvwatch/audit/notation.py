"""Reads a line of `name=value` pairs and Python's notation, as SGLang's text format has.

Such a line is cut short in places, and quotes the prompt. It is split into tokens, so that nothing
inside a string can pass for a field.
"""

import ast
import contextlib
import re
import warnings
from typing import Any

_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_TOKEN = re.compile(
    rf"(?P<string>{_STRING})(?P<is_key>: ?)?|(?P<name>[A-Za-z_][\w.-]*)(?:=(?! )|(?<=okens): )"
    r"|\[[-\d, ]*\]|(?P<open>[(\[{])|(?P<close>[)\]}])"
    r"|(?P<word>[\w.+/@-]+(?:[,:]\d[\w.+-]*|(?<!\bb)'[^\W\d]+)*)|(?P<unclosed>['\"])"
)
_CONSTANTS = {"None": None, "True": True, "False": False}
_LONGEST_VALUE = 10_000
_DEEPEST = 100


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
