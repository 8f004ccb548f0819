"""How far each action has come with each model."""

from dataclasses import dataclass

from kvwatch.agent.actions.base import PENDING

OUT, BACK = "out", "back"
NOT_TRIED = "not tried yet"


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
