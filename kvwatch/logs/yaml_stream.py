"""Reads a file of YAML records, each after a line of `---`."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

_LONGEST_RECORD = 1 << 20
_FIELD_NAME = re.compile(r"[^\W\d][\w./-]*")


def read(
    lines: Iterator[str], words: re.Pattern[str], take: Callable[[Any], None]
) -> Iterator[str]:
    """Hands over the records that hold the words, while there are records. Returns the rest."""
    held, length = list(itertools.islice(lines, 1)), 0
    while held and held[0].rstrip() == "---" and length <= _LONGEST_RECORD:
        line = next(lines, "")
        if line and line.rstrip() != "---":
            held.append(line)
            length += len(line)
            continue
        text, following = "".join(held), [line] if line else []
        # A long value is folded at any space.
        if words.search(" ".join(text.split())):
            if (record := _record(text)) is None:
                return itertools.chain(held, following, lines)
            take(record)
        held, length = following, 0
    return itertools.chain(held, lines)


def _record(text: str) -> dict[str, Any] | None:
    with contextlib.suppress(yaml.YAMLError, RecursionError):
        # Aliases can make a small document endless.
        if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            record = yaml.load(text, yaml.BaseLoader)
            if isinstance(record, dict) and all(map(_FIELD_NAME.fullmatch, record)):
                return record
    return None
