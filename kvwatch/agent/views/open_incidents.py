"""The open incidents, kept in memory so that a scrape never waits for the disk."""

import contextlib
from typing import Any

from kvwatch.agent.storage.store import STORAGE_ERRORS, Store


class OpenIncidents:
    def __init__(self, store: Store) -> None:
        self.known: list[dict[str, Any]] = []
        self._store = store

    def refresh(self) -> list[dict[str, Any]]:
        """While the database fails, the last that were read stand."""
        with contextlib.suppress(*STORAGE_ERRORS):
            self.known = self._store.open_incidents()
        return self.known
