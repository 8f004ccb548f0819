"""Encodes a record that has an entry for each model, at the cost of the entries that changed."""

import json
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class EntryCache(Generic[Entry]):
    """Entries are never changed in place. It is for one thread at a time."""

    def __init__(self, plain: Callable[[Entry], object]) -> None:
        self._plain = plain
        self._known: dict[str, tuple[Entry, bytes]] = {}

    def encode(self, rest: Mapping[str, object], key: str, entries: Mapping[str, Entry]) -> bytes:
        """JSON of the fields in `rest`, of which there is at least one, and `entries` at `key`."""
        known, texts = self._known, []
        for name, entry in entries.items():
            found = known.get(name)
            if found is None or found[0] is not entry:
                found = known[name] = (entry, json.dumps({name: self._plain(entry)})[1:-1].encode())
            texts.append(found[1])
        head = f'{json.dumps(rest)[:-1]}, "{key}": {{'.encode()
        # Other threads run while long bytes are joined, but not while text is.
        return b"".join([head, b", ".join(texts), b"}}"])
