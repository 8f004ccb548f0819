"""Carries a change of workers to every replica of a router, and sees that it took effect."""

import collections
import concurrent.futures
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from kvwatch.agent.actions.base import ActionError
from kvwatch.agent.actions.router.api import Listed, NotListeningError, RouterApi, few

_PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
# If a balancer chooses between two replicas at random, one is missed once in 4,096 times.
_SAMPLES = 12
Result = TypeVar("Result")


class Replica:
    """What answers at one address of a router's name."""

    def __init__(self, api: RouterApi, sleep: Callable[[float], None], *, is_several: bool) -> None:
        self.api = api
        # Whether the address has proved to be a balancer's, with several routers behind it.
        self.is_several = is_several
        self._sleep = sleep

    def look(self, *, closely: bool) -> list[Listed]:
        """The workers that any answer lists. A close look asks on many connections."""
        answers = self._sample() if closely or self.is_several else [self.api.workers()]
        return list({worker.id: worker for answer in answers for worker in answer}.values())

    def remove(
        self, listed: list[Listed], choose: Callable[[list[Listed]], list[Listed]]
    ) -> list[Listed]:
        """Removes workers until `choose` finds no more. Returns those that are left."""
        going = choose(listed)
        told: set[str] = set()
        for pause_s in (*_PAUSES_S, None, *_PAUSES_S):
            if not going:
                return listed
            if pause_s is None and not self._remove_ranks(going):
                break
            told |= {w.id for w in going if w.id not in told and self._tell_to_remove(w.id)}
            self._sleep(pause_s or 0)
            going = choose(listed := self.look(closely=True))
        if going:
            raise ActionError(f"{self.api} still lists {few(worker.url for worker in going)}")
        return listed

    def add(self, specs: Mapping[str, dict[str, Any]], may_add: Callable[[str], bool]) -> set[str]:
        """Returns those of the addresses that are not listed in the end."""
        told: set[str] = set()
        for pause_s in (0, *_PAUSES_S, *_PAUSES_S):
            self._sleep(pause_s)
            answers = self._sample()
            # smg refuses a worker that it is draining, and for a data-parallel one does not say so.
            draining = {w.url for answer in answers for w in answer if w.is_draining}
            present = set.intersection(*({w.url for w in answer} for answer in answers))
            absent = specs.keys() - (present - draining)
            if not (wanted := set(filter(may_add, absent))):
                break
            for url in wanted - draining - (set() if self.is_several else told):
                told.add(url)
                for _ in range(_SAMPLES if self.is_several else 1):
                    self.api.add(specs[url])
        return absent

    def _tell_to_remove(self, worker_id: str) -> bool:
        """Of several routers, only one knows the id."""
        return any(self.api.remove(worker_id) for _ in range(_SAMPLES if self.is_several else 1))

    def _remove_ranks(self, going: list[Listed]) -> bool:
        """Router 0.3.2 ignores the id of a rank. Returns whether there was one.

        It removes all ranks by the id of their address, which it tells only to whoever adds that.
        """
        specs = {w.url: w.spec for w in going if w.is_one_rank and w.status is None}
        if ids := [worker_id for spec in specs.values() if (worker_id := self.api.add(spec))]:
            self._sleep(1)
        for worker_id in ids:
            self._tell_to_remove(worker_id)
        return bool(ids)

    def _sample(self) -> list[list[Listed]]:
        answers = [self.api.workers() for _ in range(_SAMPLES)]
        self.is_several |= _are_from_several(answers)
        return answers


def _are_from_several(answers: list[list[Listed]]) -> bool:
    """One router's list changes too. But no id comes back, and none changes twice in a moment."""
    seen: set[str] = set()
    last: set[str] = set()
    ids_of = collections.defaultdict(set)
    for answer in answers:
        ids = {worker.id for worker in answer}
        if ids & (seen - last):
            return True
        seen, last = seen | ids, ids
        for worker in answer:
            ids_of[worker.entry].add(worker.id)
    return any(len(ids) > 2 for ids in ids_of.values())


def on_each(
    replicas: Sequence[Replica], work: Callable[[Replica], Result]
) -> tuple[dict[Replica, Result], list[ActionError]]:
    """No replica waits for another. Returns what those that did it gave, and the others' errors."""
    done, errors = {}, {}

    def attempt(replica: Replica) -> None:
        try:
            done[replica] = work(replica)
        except ActionError as error:
            errors[replica] = error

    with concurrent.futures.ThreadPoolExecutor(len(replicas) or 1) as pool:
        list((pool.map if len(replicas) > 1 else map)(attempt, replicas))
    if _is_an_unused_family(errors, list(done)):
        return done, []
    return done, [errors[replica] for replica in replicas if replica in errors]


def _is_an_unused_family(errors: Mapping[Replica, ActionError], reached: list[Replica]) -> bool:
    """A name such as localhost has an IPv4 and an IPv6 address, and a router listens on one."""
    failing, working = ({":" in str(r.api.address) for r in some} for some in (errors, reached))
    is_silent = all(isinstance(error, NotListeningError) for error in errors.values())
    return is_silent and not failing & working and len(errors) <= len(reached)
