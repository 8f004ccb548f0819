"""Makes text that a client chose safe to store, log and show."""

from collections.abc import Sequence

MAX_FIELD_CHARS = 200
# Not printable to Python, yet part of ordinary names: joiners, and spaces that do not break.
_HARMLESS = "\u200c\u200d\xa0\u202f\u3000"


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
