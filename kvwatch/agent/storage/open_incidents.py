"""The open incidents, kept in memory so that a scrape never waits for the disk."""

import contextlib
from typing import Any

from kvwatch.agent.storage.database import STORAGE_ERRORS, Database


class OpenIncidents:
    def __init__(self, db: Database) -> None:
        self.known: list[dict[str, Any]] = []
        self._db = db

    def refresh(self) -> list[dict[str, Any]]:
        """While the database fails, the last that were read stand."""
        with contextlib.suppress(*STORAGE_ERRORS):
            self.known = self._db.open_incidents()
        return self.known
