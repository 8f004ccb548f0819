"""Tells a call that goes on failing from one that failed once."""

from dataclasses import dataclass

from kvwatch.agent.fleet.store import StoreError
from kvwatch.core.messages import log


@dataclass
class Failures:
    meaning: str
    # So many in a row are a problem.
    enough: int
    count: int = 0
    problem: str | None = None

    def add(self, error: StoreError) -> None:
        self.count += 1
        if self.count <= self.enough:
            log.warning("%s: %s", self.meaning, error)
        # The first words stay: a quota's own text changes with its use, and would page anew.
        if self.count == self.enough:
            self.problem = f"{self.meaning}: {error}"

    def clear(self) -> None:
        self.count, self.problem = 0, None
