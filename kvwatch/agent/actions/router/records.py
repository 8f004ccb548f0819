"""The saved workers of one router, and which of them may return."""

import contextlib
import threading
from collections.abc import Callable, Iterable

from kvwatch.agent.model.state import ModelState, Worker
from kvwatch.agent.model.wire import changed
from kvwatch.agent.storage.database import STORAGE_ERRORS
from kvwatch.agent.switch.switch import Switch

# A worker that no enable has admitted for this long is taken to be gone.
FORGET_AFTER_S = 86_400.0


def last_enable(state: ModelState) -> int:
    return state.enable.serial if state.enable else 0


def verified_instance(state: ModelState, worker: Worker) -> str | None:
    """The run of its engine that an enable has admitted since the worker was removed."""
    if state.enable is None or state.enable.serial <= worker.after_enable:
        return None
    # The agent that enabled may know the engine at another address than its router does.
    found = [e for e in state.enable.admitted if e.name == worker.engine]
    found += [e for e in state.enable.admitted if e.url == worker.url]
    return found[0].instance if found else None


def is_released(state: ModelState, worker: Worker) -> bool:
    """After a forced enable, a person or discovery may add even one that did not answer."""
    enable = state.enable
    is_forced = enable is not None and enable.forced and enable.serial > worker.after_enable
    return is_forced or verified_instance(state, worker) is not None


class Records:
    def __init__(
        self, router: str, host: str | None, switch: Switch, clock: Callable[[], float]
    ) -> None:
        """`host` is given where each host of a fleet has a router of its own at this address."""
        self._router = router
        self._suffix = f" on {host}" if host else ""
        self._switch = switch
        self._clock = clock
        self._lock = threading.Lock()

    def out(self, state: ModelState) -> dict[str, Worker]:
        """By address."""
        return {
            w.url: w for key, w in self._all_out(state).items() if key == self._key(state, w.url)
        }

    def of(self, state: ModelState, url: str) -> Worker | None:
        return state.workers.get(self._key(state, url))

    def expired(self, state: ModelState) -> dict[str, Worker]:
        """By key. Those of other hosts count too, as a host may be gone for good."""
        enabled = state.enable.time if state.enable else 0
        return {
            key: worker
            for key, worker in self._all_out(state).items()
            if self._clock() - max(worker.time, enabled) > FORGET_AFTER_S
        }

    def forget_expired(self, model: str) -> list[Worker]:
        with self._lock:
            expired = self.expired(self._switch.state.model(model))
            self._write(model, expired, out=False)
        return list(expired.values())

    def save(self, model: str, workers: Iterable[Worker], *, out: bool) -> None:
        with self._lock:
            state, updates = self._switch.state.model(model), {}
            for worker in workers:
                serial = known.serial if (known := self.of(state, worker.url)) else 0
                # One that was removed again since it was read is not back.
                if out or serial == worker.serial:
                    updates[self._key(state, worker.url)] = changed(worker, serial=serial)
            self._write(model, updates, out=out)

    def _write(self, model: str, workers: dict[str, Worker], *, out: bool) -> None:
        updates = {
            key: changed(worker, serial=worker.serial + 1, time=self._clock(), out=out)
            for key, worker in workers.items()
        }
        # A failing disk must not keep a leaking worker in service. The record holds in memory.
        with contextlib.suppress(*STORAGE_ERRORS):
            if updates:
                self._switch.merge(ModelState(name=model, workers=updates))

    def _all_out(self, state: ModelState) -> dict[str, Worker]:
        return {key: w for key, w in state.workers.items() if w.out and w.router == self._router}

    def _key(self, state: ModelState, url: str) -> str:
        """A worker that is out under no host's name is any host's to restore."""
        key = f"{self._router} {url}"
        return key if key in state.workers and state.workers[key].out else key + self._suffix
