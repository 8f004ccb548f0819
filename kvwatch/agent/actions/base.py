"""What every action is, and how far each has come with each model."""

import abc
from dataclasses import dataclass

from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState
from kvwatch.core.messages import KvwatchError

PENDING, CONFIRMED, SKIPPED, FAILED = "pending", "confirmed", "skipped", "failed"
STATES = (PENDING, CONFIRMED, SKIPPED, FAILED)
OUT, BACK = "out", "back"
NOT_TRIED = "not tried yet"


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


@dataclass
class Job:
    action: str
    model: str
    goal: str
    # Since when it has been unconfirmed.
    since: float
    state: str = PENDING
    detail: str = NOT_TRIED
    attempts: int = 0
    failures: int = 0
    was_confirmed: bool = False
    due: float = float("-inf")
    # What is to be out: the model, or certain nodes. A change makes the job due at once.
    extent: object = None


class JobBoard:
    def __init__(self) -> None:
        # And then by action. The runner replaces it whole, so readers need no lock.
        self.by_model: dict[str, dict[str, Job]] = {}

    def jobs(self, model: str | None = None) -> list[Job]:
        models = self.by_model.values() if model is None else [self.by_model.get(model, {})]
        return [job for jobs in models for job in jobs.values()]
