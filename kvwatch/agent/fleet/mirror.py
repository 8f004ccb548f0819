"""A live copy of the keys under one prefix."""

import threading
from collections.abc import Callable

from kvwatch.agent import wire
from kvwatch.agent.fleet.etcd import Entry, Etcd, EtcdError
from kvwatch.agent.wire import AnyRecord, Record
from kvwatch.core.errors import FormatError

CONNECTING = "not connected yet"


class Mirror:
    """Names are keys without the prefix."""

    def __init__(self, etcd: Etcd, prefix: str, on_change: Callable[[str], None]) -> None:
        self.etcd = etcd
        self.prefix = prefix
        # Why the copy may be out of date.
        self.problem: str | None = CONNECTING
        self._on_change = on_change
        self._lock = threading.Lock()
        self._entries: dict[str, Entry] = {}
        self._decoded: dict[str, tuple[Entry, Record | FormatError]] = {}
        self._revision: int | None = None

    def follow(self) -> bool:
        """Blocks while changes come. Returns whether etcd answered."""
        try:
            revision = self._read_all() if self._revision is None else self._revision
            self._revision = None
            for entries in self.etcd.watch(self.prefix, revision):
                self.problem = None
                self.take(*entries)
                revision = entries[-1].revision if entries else revision
            self._revision = revision
        except EtcdError as error:
            self.problem = str(error)
        return self.problem is None

    def take(self, *entries: Entry) -> None:
        names = {}
        with self._lock:
            for entry in entries:
                name = entry.key.removeprefix(self.prefix)
                if entry.revision > self.revision(name):
                    self._entries[name] = names[name] = entry
                    if entry.value is None:
                        del self._entries[name]
                        self._decoded.pop(name, None)
        for name in names:
            self._on_change(name)

    def entry(self, name: str) -> Entry | None:
        return self._entries.get(name)

    def revision(self, name: str) -> int:
        entry = self._entries.get(name)
        return entry.revision if entry else 0

    def under(self, folder: str) -> list[str]:
        return sorted(name for name in list(self._entries) if name.startswith(folder))

    def read(self, name: str, kind: type[AnyRecord]) -> AnyRecord | None:
        """None if it is absent or unreadable."""
        entry, cached = self._entries.get(name), self._decoded.get(name)
        if entry is None:
            return None
        if cached is None or cached[0] is not entry:
            try:
                cached = entry, wire.decode(kind, entry.value or b"")
            except FormatError as error:
                cached = entry, error
            self._decoded[name] = cached
        return cached[1] if isinstance(cached[1], kind) else None

    def unreadable(self) -> dict[str, str]:
        decoded = list(self._decoded.items())
        return {name: str(found) for name, (_, found) in decoded if isinstance(found, FormatError)}

    def _read_all(self) -> int:
        entries, revision = self.etcd.read(self.prefix)
        found = {entry.key.removeprefix(self.prefix): entry for entry in entries}
        with self._lock:
            self._entries, self._decoded = dict(found), {}
        for name in found:
            self._on_change(name)
        return revision
