"""What every action is."""

import abc
from dataclasses import dataclass
from typing import Any

from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState
from kvwatch.core import records
from kvwatch.core.errors import KvwatchError

PENDING, CONFIRMED, SKIPPED, FAILED = "pending", "confirmed", "skipped", "failed"
STATES = (PENDING, CONFIRMED, SKIPPED, FAILED)


class ActionError(KvwatchError):
    """Not done, or not yet. The text goes into logs and pages, so it quotes no secret."""


@dataclass(frozen=True)
class Outcome:
    detail: str
    state: str = CONFIRMED


class Action(abc.ABC):
    """Each call may block, may be repeated, and either confirms its effect or raises."""

    # How often a confirmed action is checked again while the latch holds.
    repeat_s = 1.0
    # Whether an enable leaves it something to undo.
    has_undo = False

    def __init__(self, name: str, deployment: str, node: Node) -> None:
        self.name = name
        self._deployment = deployment
        self._node = node

    def covers(self, state: ModelState) -> bool:
        return state.holding(self._node.id) is not None

    def is_unfinished(self, state: ModelState) -> bool:
        """Whether the shared state holds something to undo that another agent has done."""
        return False

    @abc.abstractmethod
    def disable(self, state: ModelState) -> Outcome: ...

    def enable(self, state: ModelState) -> Outcome:
        return Outcome("there is nothing to undo", SKIPPED)

    @abc.abstractmethod
    def dry_run(self, model: str, drill: str) -> Outcome:
        """Go as far as is possible without taking anything out."""

    def _notice(self, event: str, state: ModelState) -> dict[str, Any]:
        """What a webhook or command is told. The `id` is the same each time that it is repeated."""
        holding = state.holding(self._node.id) if event == "disable" else None
        trip, enable = holding[1] if holding else None, state.enable
        cause = trip or enable
        return {
            "format": records.FORMAT_VERSION,
            "id": holding[0] if holding else f"enable-{enable.serial if enable else 0}",
            "event": event,
            "deployment": self._deployment,
            "model": state.name,
            "node": self._node.name,
            "scope": trip.scope if trip else None,
            "by": cause.by if cause else None,
            "reason": cause.reason if cause else None,
            "finding_id": trip.finding_id if trip else None,
        }
