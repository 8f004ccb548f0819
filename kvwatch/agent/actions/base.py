"""What every action is."""

import abc
from dataclasses import dataclass

from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState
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

    def __init__(self, name: str, node: Node) -> None:
        self.name = name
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
