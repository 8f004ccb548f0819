"""What people are told: the log, errors worded for them, and clients' text made safe to show."""

import logging
from collections.abc import Sequence

log = logging.getLogger("kvwatch")
MAX_FIELD_CHARS = 200
# Not printable to Python, yet part of ordinary names: joiners, and spaces that do not break.
_HARMLESS = "\u200c\u200d\xa0\u202f\u3000"


class KvwatchError(Exception):
    """An operation could not be carried out. Commands exit 1."""


class InputError(KvwatchError):
    """An argument, setting or file is wrong. Commands exit 2."""


class FormatError(InputError):
    """A stored record is damaged, or has a format version that this release cannot read."""


def printable(text: object, limit: int = MAX_FIELD_CHARS) -> str:
    """Cut to `limit` characters and replace control characters and lone surrogates."""
    cut = str(text)[:limit]
    if cut.isprintable():
        return cut
    return "".join(
        c if c.isprintable() or c in _HARMLESS else "\N{REPLACEMENT CHARACTER}" for c in cut
    )


def one_line(text: str) -> str:
    """All of it, so that nothing in it can pass for another line of a log."""
    return printable(text.rstrip("\n").replace("\n", " "), len(text))


def few(items: Sequence[str], most: int, between: str = ", ") -> str:
    return between.join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)
