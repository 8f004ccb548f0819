"""Puts the workers that an enable has verified back on every replica of a router."""

from collections.abc import Callable
from dataclasses import dataclass

from kvwatch.agent.actions.base import ActionError
from kvwatch.agent.actions.router.api import Listed, few, is_from_smg
from kvwatch.agent.actions.router.choice import Choice
from kvwatch.agent.actions.router.records import Records, is_released, verified_instance
from kvwatch.agent.actions.router.replicas import Replica, on_each
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.messages import KvwatchError
from kvwatch.engines.model import Engine

# When its 5 s are over, smg removes whatever has the drained worker's address, even if restored.
_DRAIN_S, _DRAIN_STEP_S = 6.0, 0.2


@dataclass(eq=False)
class Restorer:
    switch: Switch
    records: Records
    choice: Choice
    describe: Callable[[str], Engine]
    clock: Callable[[], float]
    sleep: Callable[[float], None]

    def __post_init__(self) -> None:
        # Model -> when one of its workers may last have begun to drain.
        self._drains: dict[str, float] = {}

    def note_removal(self, model: str) -> None:
        self._drains[model] = self.clock()

    def restore(
        self, model: str, listings: dict[Replica, list[Listed]], *, is_whole: bool
    ) -> list[ActionError]:
        """A worker counts as back once every replica lists it, so `is_whole` must hold."""
        state = self.switch.state.model(model)
        free = {
            url: worker
            for url, worker in self.records.out(state).items()
            if is_released(state, worker) and not self.choice.is_held(state, url)
        }
        if not (free and listings):
            return []

        def may_add(url: str) -> bool:
            return not self.choice.is_held(self.switch.state.model(model), url)

        present = [{w.url for w in listed if not w.is_draining} for listed in listings.values()]
        due, errors = {}, []
        for url, worker in free.items():
            instance = verified_instance(state, worker) if may_add(url) else None
            try:
                # An engine that has restarted since is not the one that was verified.
                if instance is not None and (
                    all(url in urls for urls in present) or self.describe(url).instance == instance
                ):
                    due[url] = worker.spec
            except KvwatchError as error:
                errors.append(ActionError(f"cannot restore {url}: {error}"))
        # Those that something else has added.
        back = set(filter(may_add, free.keys() - due.keys())).intersection(*present)
        if due:
            if any(map(is_from_smg, due.values())):
                self._wait_for_drains(model, lambda: any(map(may_add, due)))
            absent, failures = on_each(list(listings), lambda replica: replica.add(due, may_add))
            errors += failures + [
                ActionError(f"cannot restore {few(urls)}: {replica.api} does not list them")
                for replica, urls in absent.items()
                if urls
            ]
            back |= set() if failures else set(due).difference(*absent.values())
        if is_whole:
            self.records.save(model, [free[url] for url in back], out=False)
        return errors

    def _wait_for_drains(self, model: str, is_wanted: Callable[[], bool]) -> None:
        """In steps, because a new disable waits for this attempt to end."""
        left_s = min(self._drains.get(model, 0) + _DRAIN_S - self.clock(), _DRAIN_S)
        while left_s > 0 and is_wanted():
            self.sleep(_DRAIN_STEP_S)
            left_s -= _DRAIN_STEP_S
