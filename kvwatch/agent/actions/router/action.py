"""Takes a model's workers off a router, and puts back those that an enable admitted."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvwatch.agent.actions.base import SKIPPED, Action, ActionError, Outcome
from kvwatch.agent.actions.router import records
from kvwatch.agent.actions.router.api import Listed, NotARouterError, RouterApi, few
from kvwatch.agent.actions.router.choice import Choice, WorkerEngines
from kvwatch.agent.actions.router.records import Records, last_enable, verified_instance
from kvwatch.agent.actions.router.replicas import Replica, on_each
from kvwatch.agent.actions.router.restorer import Restorer
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState, Worker
from kvwatch.agent.model.wire import changed
from kvwatch.agent.switch.switch import Switch

_SEVERAL = (
    "several routers answer at {}, and not all can be reached for certain. List each in"
    " switch.routers, or give a name that resolves to each, such as a headless Service's"
)
_UNKNOWN = (
    "{} lists workers that may serve the model, but that do not say which engine they are."
    " Remove them, or make their /server_info answer: {}"
)


@dataclass
class _Seen:
    """What earlier attempts saw, for as long as the same is to be out."""

    extent: object
    # A replica's address -> the workers that it was left with.
    listed: dict[str | None, set[str]] = field(default_factory=dict)
    # A worker's address -> its count of returns.
    returns: dict[str, int] = field(default_factory=dict)
    is_several: bool = False


class Router(Action):
    repeat_s = 2.0
    sleep = staticmethod(time.sleep)

    def __init__(
        self,
        name: str,
        node: Node,
        api: RouterApi,
        switch: Switch,
        engines: WorkerEngines,
        clock: Callable[[], float],
        *,
        host: str | None,
        may_be_a_proxy: bool,
        has_own_actions: bool,
    ) -> None:
        super().__init__(name, node)
        self._api = api
        self._switch = switch
        self._engines = engines
        self._records = Records(api.url, host, switch, clock)
        self._choice = Choice(switch, self._records, engines)
        self._restorer = Restorer(
            switch, self._records, self._choice, engines.describe, clock, self.sleep
        )
        self._clock = clock
        self._may_be_a_proxy = may_be_a_proxy
        self._has_own_actions = has_own_actions
        self._seen: dict[str, _Seen] = {}

    def covers(self, state: ModelState) -> bool:
        return bool(state.trips)

    def is_unfinished(self, state: ModelState) -> bool:
        return bool(self._records.out(state) or self._records.expired(state))

    def disable(self, state: ModelState) -> Outcome:
        listings, errors = self._clear_all(state)
        if not self._out(state.name) and (skipped := self._as_a_proxy(listings, errors)):
            return skipped
        errors += self._restorer.restore(state.name, listings, is_whole=not errors)
        if self._seen[state.name].is_several:
            errors.append(ActionError(_SEVERAL.format(self._api.url)))
        errors += self._doubts(state, listings)
        _raise_any(errors)
        if saved := self._out(state.name):
            return self._unless_they_stay_off(state) or Outcome(
                f"{len(saved)} workers are off {self._api.url}{_addresses(listings)}"
            )
        return Outcome(f"{self._api.url} lists no worker to remove", SKIPPED)

    def enable(self, state: ModelState) -> Outcome:
        forgotten = few(worker.url for worker in self._records.forget_expired(state.name))
        listings, errors = self._clear_all(state)
        errors += self._restorer.restore(state.name, listings, is_whole=not errors)
        left = self._out(state.name).values()
        # A router that is gone is no failure while nothing is to be put back on it.
        if listings or any(verified_instance(state, worker) is not None for worker in left):
            _raise_any(errors)
        if forgotten and not left:
            return Outcome(f"workers that stayed out for a day are forgotten: {forgotten}")
        if not left:
            return Outcome("its workers are back")
        return self._unless_they_stay_off(state) or Outcome(
            f"{len(left)} workers stay out until an enable verifies them"
        )

    def dry_run(self, model: str, drill: str) -> Outcome:
        state = ModelState(name=model)

        def try_out(replica: Replica) -> list[Listed]:
            listed = replica.look(closely=True)
            replica.api.check_access()
            if replica.is_several:
                raise ActionError(_SEVERAL.format(replica.api))
            self._engines.ask(w.url for w in listed if self._choice.serves(state, w) is None)
            return listed

        self._engines.forget_old_answers()
        listings, errors = on_each(self._replicas(is_several=False), try_out)
        if skipped := self._as_a_proxy(listings, errors):
            return skipped
        _raise_any(errors + self._doubts(state, listings))
        specs = {
            w.url: w.spec
            for listed in listings.values()
            for w in listed
            if self._choice.serves(state, w)
        }
        if discovered := list(filter(records.is_discovered, specs.values())):
            detail = f"the discovery of {self._api.url} would put {len(discovered)} workers back"
            if self._has_own_actions:
                return Outcome(f"{detail}, unless a command or webhook stops it", SKIPPED)
            raise ActionError(f"{detail}. Add a command or webhook to {records.remedy(discovered)}")
        if specs:
            where = _addresses(listings)
            return Outcome(f"{self._api.url} would give up {len(specs)} workers{where}")
        return Outcome(f"{self._api.url} lists no worker of the model", SKIPPED)

    def _replicas(self, *, is_several: bool) -> list[Replica]:
        return [Replica(api, self.sleep, is_several=is_several) for api in self._api.each_address()]

    def _as_a_proxy(
        self, listings: dict[Replica, list[Listed]], errors: list[ActionError]
    ) -> Outcome | None:
        no_router = next((error for error in errors if isinstance(error, NotARouterError)), None)
        is_proxy = self._may_be_a_proxy and no_router and not listings
        return Outcome(str(no_router), SKIPPED) if is_proxy else None

    def _clear_all(
        self, state: ModelState
    ) -> tuple[dict[Replica, list[Listed]], list[ActionError]]:
        """Removes what must be off. Returns what the replicas that did so still list."""
        nodes = {trip.node_id for trip in state.trips.values()}
        extent = (last_enable(state), state.is_out_everywhere or nodes)
        seen = self._seen.get(state.name)
        if seen is None or seen.extent != extent:
            seen = self._seen[state.name] = _Seen(extent)
            if state.trips:  # another agent may have been quicker
                self._restorer.note_removal(state.name)
        self._engines.forget_old_answers()
        try:
            replicas = self._replicas(is_several=seen.is_several)
        except ActionError as error:
            return {}, [error]
        result = on_each(replicas, lambda replica: self._clear(state, seen, replica))
        seen.is_several |= any(replica.is_several for replica in replicas)
        seen.returns = {url: worker.returns for url, worker in self._out(state.name).items()}
        return result

    def _clear(self, state: ModelState, seen: _Seen, replica: Replica) -> list[Listed]:
        before = seen.listed.get(replica.api.address)
        removed: dict[str, Worker] = {}

        def choose(listed: list[Listed]) -> list[Listed]:
            self._choice.forget_replaced(state.name, listed)
            going = [w for w in listed if not w.is_draining and self._choice.must_go(state, w)]
            new = {
                w.url: self._record(state, w, seen, before is not None and w.url not in before)
                for w in going
                if w.url not in removed
            }
            self._save_removed(state.name, list(new.values()), again=False)
            removed.update(new)
            return going

        try:
            listed = replica.remove(replica.look(closely=False), choose)
            if before is None and not removed:
                listed = replica.remove(replica.look(closely=True), choose)
            if state.trips and (unknown := self._choice.unknown(state, listed)):
                # Asking can take long, so it comes after the removal of those that are known.
                self._engines.ask(worker.url for worker in unknown)
                listed = replica.remove(listed, choose)
        finally:
            if removed:
                self._restorer.note_removal(state.name)
        # Again, as an agent that saw them listed meanwhile may have marked them restored.
        self._save_removed(state.name, list(removed.values()), again=True)
        seen.listed[replica.api.address] = {w.url for w in listed if not w.is_draining}
        return listed

    def _record(self, state: ModelState, worker: Listed, seen: _Seen, is_back: bool) -> Worker:
        now = self._switch.state.model(state.name)
        # An enable that came after `state` has followed the disable that removes this worker.
        was_held, is_held = (self._choice.is_held(s, worker.url) for s in (state, now))
        after_enable = last_enable(state if was_held and not is_held else now)
        record = Worker(
            serial=0,
            time=self._clock(),
            out=True,
            router=self._api.url,
            url=worker.url,
            engine=self._choice.engine_name(state, worker.url),
            spec=worker.spec,
            after_enable=after_enable,
        )
        known = self._records.of(now, worker.url)
        if known and known.out and known.after_enable >= after_enable:
            record = changed(known, engine=record.engine, spec=record.spec)
        if is_back:
            return records.returned(record, seen.returns.get(worker.url, 0), self._clock())
        return record

    def _save_removed(self, model: str, workers: list[Worker], *, again: bool) -> None:
        """Unless `again`, a record that is saved already is not written anew."""
        saved = self._out(model)
        self._records.save(model, [w for w in workers if again or saved.get(w.url) != w], out=True)

    def _unless_they_stay_off(self, state: ModelState) -> Outcome | None:
        off = [
            worker
            for url, worker in self._out(state.name).items()
            if worker.after_enable >= last_enable(state) or self._choice.is_held(state, url)
        ]
        are_held = any(self._choice.is_held(state, worker.url) for worker in off)
        return records.unless_they_stay_off(self._api.url, off, self._clock(), are_held=are_held)

    def _doubts(
        self, state: ModelState, listings: dict[Replica, list[Listed]]
    ) -> list[ActionError]:
        """Removing such a worker could take another model, or a sound node, out of service."""
        urls = [w.url for listed in listings.values() for w in self._choice.unknown(state, listed)]
        return [ActionError(_UNKNOWN.format(self._api.url, few(urls)))] if urls else []

    def _out(self, model: str) -> dict[str, Worker]:
        return self._records.out(self._switch.state.model(model))


def _raise_any(errors: list[ActionError]) -> None:
    if errors:
        raise ActionError("; ".join(map(str, errors[:5])))


def _addresses(listings: dict[Replica, list[Listed]]) -> str:
    return f", at each of its {len(listings)} addresses" if len(listings) > 1 else ""
