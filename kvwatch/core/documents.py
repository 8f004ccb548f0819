"""Reads JSON that another program wrote, so that whatever stores or shows it next cannot fail."""

import contextlib
import json
import re
from typing import Any

# Beyond this, a number is no count, size or time.
_LARGEST = 2**63
_MAX_DEPTH = 32
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def parse(content: bytes | str) -> Any:
    """Raises ValueError unless it is JSON. The result is `sanitize`."""
    try:
        return sanitize(json.loads(content))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def sanitize(value: Any, depth: int = 0) -> Any:
    """NaN, numbers beyond 64 bits and what lies too deep become None, and lone surrogates U+FFFD.

    The rest is kept, as one bad value must not cost a whole finding.
    """
    if isinstance(value, str):
        return value if value.isascii() else _LONE_SURROGATE.sub("\ufffd", value)
    if isinstance(value, (int, float)):
        return value if -_LARGEST <= value < _LARGEST else None
    if depth >= _MAX_DEPTH:
        return None
    if isinstance(value, dict):
        return {sanitize(key): sanitize(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([sanitize(item, depth + 1) for item in value])
    return value


def whole(value: Any, least: int = 0) -> int:
    """A count that may be written as a number or as text. Anything else raises ValueError."""
    with contextlib.suppress(TypeError, OverflowError):
        if least <= (number := int(value)) < _LARGEST:
            return number
    raise ValueError("not a count")
