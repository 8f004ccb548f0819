"""The saved workers of one router: which of them may return, and whether the others stay off.

A worker's returns are counted in its shared record, as any agent of a fleet may see one.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kvwatch.agent.actions.base import PENDING, ActionError, Outcome
from kvwatch.agent.actions.router.api import few
from kvwatch.agent.model.state import ModelState, Worker
from kvwatch.agent.model.wire import changed
from kvwatch.agent.storage.database import STORAGE_ERRORS
from kvwatch.agent.switch.switch import Switch

# A worker that no enable has admitted for this long is taken to be gone.
FORGET_AFTER_S = 86_400.0
# Two rounds of smg's Kubernetes discovery, each with its drain.
QUIET_S = 130.0
# Returns that lie further apart are separate events, such as restarts of the router.
_RELATED_S = 900.0
_PROVIDER, _POD = "smg.ai/discovery-provider", "smg.ai/pod-uid"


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


def is_discovered(spec: Mapping[str, Any]) -> bool:
    return bool({_PROVIDER, _POD} & set(spec.get("labels", ())))


def remedy(specs: Sequence[Mapping[str, Any]]) -> str:
    found = [spec["labels"].get(_PROVIDER) for spec in specs if is_discovered(spec)]
    if "file" in found:
        return "take them out of the router's --discovery-file"
    if found:
        return "take the label that the router selects off their pods, or scale them to zero"
    return "take them out of the router's discovery or of whatever else adds them, or stop them"


def returned(worker: Worker, returns_before: int, now: float) -> Worker:
    """`returns_before` was the count while it was last seen gone, so no return counts twice."""
    if worker.returns > returns_before:
        return worker
    away_s = max(now - worker.time, 0)
    returns = worker.returns + 1 if away_s <= _RELATED_S else 1
    return changed(worker, returns=returns, away_s=min(away_s, _RELATED_S))


def unless_they_stay_off(
    router: str, workers: Sequence[Worker], now: float, *, are_held: bool
) -> Outcome | None:
    """Raises while they keep returning. One return may be a restart, and is only watched.

    Unless they `are_held` by a latch, they wait only for an enable.
    """

    def advice(some: Sequence[Worker]) -> str:
        stop = remedy([worker.spec for worker in some])
        return stop if are_held else f"run `kvwatch enable` to verify them, or {stop}"

    back = [w for w in workers if w.returns and now - w.time <= _RELATED_S]
    # Pods that are replaced one by one each return once, under a new address.
    goes_on = bool(back) and max(w.time for w in back) - min(w.time for w in back) > QUIET_S
    if recurring := [
        w
        for w in workers
        if w.returns
        and (w.returns > 1 or goes_on or is_discovered(w.spec))
        and now - w.time < max(QUIET_S, 2 * w.away_s)
    ]:
        raise ActionError(
            f"workers keep returning to {router}, and get requests until they are removed again."
            f" To stop it, {advice(recurring)}: {few(w.url for w in recurring)}"
        )
    if watched := [
        w for w in workers if (w.returns or is_discovered(w.spec)) and now - w.time < QUIET_S
    ]:
        why = "came back once" if any(w.returns for w in watched) else "were found by discovery"
        return Outcome(
            f"{len(watched)} workers are off {router}, but {why}, so they must stay off for"
            f" {QUIET_S:.0f} s. Meanwhile, {advice(watched)}",
            PENDING,
        )
    return None
