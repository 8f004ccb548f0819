"""Makes text that a client chose safe to store, log and show."""

MAX_FIELD_CHARS = 200


def printable(text: object, limit: int = MAX_FIELD_CHARS) -> str:
    """Cut to `limit` characters and replace control characters and lone surrogates."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in str(text)[:limit])
