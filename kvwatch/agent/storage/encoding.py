"""Encodes a record that has an entry for each model, at the cost of the entries that changed."""

import itertools
import json
import operator
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class EntryCache(Generic[Entry]):
    """Neither entries nor their mapping change in place. It is for one thread at a time."""

    def __init__(self, plain: Callable[[Entry], object]) -> None:
        self._plain = plain
        self._last: Mapping[str, Entry] = {}
        self._texts: dict[str, bytes] = {}

    def encode(self, rest: Mapping[str, object], key: str, entries: Mapping[str, Entry]) -> bytes:
        """JSON of the fields in `rest`, of which there is at least one, and `entries` at `key`."""
        are_new = map(operator.is_not, entries.values(), map(self._last.get, entries))
        self._last = {}  # should an entry fail
        for name in itertools.compress(entries, are_new):
            self._texts[name] = json.dumps({name: self._plain(entries[name])})[1:-1].encode()
        self._last = entries
        head = f'{json.dumps(rest)[:-1]}, "{key}": {{'.encode()
        # Other threads run while long bytes are joined, but not while text is.
        return b"".join([head, b", ".join(map(self._texts.__getitem__, entries)), b"}}"])
