"""The saved workers of one router, and which of them may return."""

import contextlib
import threading
from collections.abc import Callable, Iterable

from kvwatch.agent.state import ModelState, Worker
from kvwatch.agent.storage.store import STORAGE_ERRORS
from kvwatch.agent.switch import Switch
from kvwatch.agent.wire import changed


def last_enable(state: ModelState) -> int:
    return state.enable.serial if state.enable else 0


def verified_instance(state: ModelState, worker: Worker) -> str | None:
    """The run of its engine that an enable has admitted since the worker was removed."""
    if state.enable is None or state.enable.serial <= worker.after_enable:
        return None
    return next((e.instance for e in state.enable.admitted if e.url == worker.url), None)


def is_released(state: ModelState, worker: Worker) -> bool:
    """After a forced enable, a person or discovery may add even one that did not answer."""
    enable = state.enable
    is_forced = enable is not None and enable.forced and enable.serial > worker.after_enable
    return is_forced or verified_instance(state, worker) is not None


class Records:
    def __init__(self, router: str, switch: Switch, clock: Callable[[], float]) -> None:
        self._router = router
        self._switch = switch
        self._clock = clock
        self._lock = threading.Lock()

    def out(self, state: ModelState) -> dict[str, Worker]:
        """By address."""
        return {w.url: w for w in state.workers.values() if w.out and w.router == self._router}

    def of(self, state: ModelState, url: str) -> Worker | None:
        return state.workers.get(self._key(url))

    def save(self, model: str, workers: Iterable[Worker], *, out: bool) -> None:
        with self._lock:
            state, updates = self._switch.state.model(model), {}
            for worker in workers:
                serial = known.serial + 1 if (known := self.of(state, worker.url)) else 1
                updates[self._key(worker.url)] = changed(
                    worker, serial=serial, time=self._clock(), out=out
                )
            # A failing disk must not keep a leaking worker in service. The record holds in memory.
            with contextlib.suppress(*STORAGE_ERRORS):
                if updates:
                    self._switch.merge(ModelState(name=model, workers=updates))

    def _key(self, url: str) -> str:
        return f"{self._router} {url}"
