"""Decides which of a router's workers must be off it."""

from kvwatch.agent.actions.router.api import Listed
from kvwatch.agent.actions.router.engines import WorkerEngines
from kvwatch.agent.actions.router.records import Records, is_released
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.model.wire import changed
from kvwatch.agent.switch.switch import Switch


class Choice:
    def __init__(self, switch: Switch, records: Records, engines: WorkerEngines) -> None:
        self._switch = switch
        self._records = records
        self._engines = engines

    def unknown(self, state: ModelState, listed: list[Listed]) -> list[Listed]:
        """Those that get requests, and of which it is not known whether they must go."""
        live = [worker for worker in listed if worker.is_healthy]
        if state.is_out_everywhere or not state.trips:
            return [worker for worker in live if self.serves(state, worker) is None]
        # With only some nodes out, there is no doubt once each of their engines has been removed.
        removed = self._records.out(self._switch.state.model(state.name))
        names = {self.engine_name(state, url) for url in removed}
        if all(names.issuperset(trip.engines) for trip in state.trips.values()):
            return []
        return [
            worker
            for worker in live
            if self.serves(state, worker) is not False and not self._engines.at(worker.url)
        ]

    def must_go(self, state: ModelState, worker: Listed) -> bool:
        if not self.serves(state, worker):
            return False
        now = self._switch.state.model(state.name)
        saved = self._records.of(now, worker.url)
        is_kept_out = saved is not None and saved.out and not is_released(now, saved)
        return is_kept_out or self.is_held(now, worker.url)

    def forget_replaced(self, model: str, listed: list[Listed]) -> None:
        """A new pod may be given the address of one that was kept out. Hooks tell them apart."""
        state = self._switch.state.model(model)
        out = self._records.out(state)
        if state.trips:
            # Whichever pod has the address while the model is out waits for the enable.
            engines = {url: engine for url in out if (engine := self._engines.at(url))}
        else:
            # Without hooks, an engine is named after its address.
            named = {url for url, w in out.items() if w.engine and f"//{w.engine}" not in url}
            engines = self._engines.ask_anew(named & {w.url for w in listed if w.is_healthy})
        replaced = [
            changed(out[url], engine=engine.name)
            for url, engine in engines.items()
            if engine.reports and engine.name != out[url].engine
        ]
        self._records.save(model, replaced, out=bool(state.trips))

    def serves(self, state: ModelState, worker: Listed) -> bool | None:
        """None if it is not known. A nameless one that was removed before is the model's."""
        serves = self._engines.serves(worker, state.name)
        saved = self._records.of(state, worker.url)
        return True if serves is None and saved and saved.out else serves

    def is_held(self, state: ModelState, url: str) -> bool:
        if state.is_out_everywhere:
            return True
        name = self.engine_name(state, url)
        return any(name in trip.engines for trip in state.trips.values())

    def engine_name(self, state: ModelState, url: str) -> str | None:
        engine, saved = self._engines.at(url), self._records.of(state, url)
        return engine.name if engine else saved.engine if saved else None
