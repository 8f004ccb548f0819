"""Tells which engine is behind each of a router's workers, and which must be off it."""

import concurrent.futures
from collections.abc import Callable, Collection, Iterable

from kvwatch.agent.actions.router.api import Listed
from kvwatch.agent.actions.router.records import Records, is_released
from kvwatch.agent.inventory.discovery import Discovery
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.model.wire import changed
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.messages import KvwatchError
from kvwatch.engines.model import Engine

_FRESH_S = 15.0
_ASK_FOR_S = 5.0
_AT_ONCE = 32


class WorkerEngines:
    """The survey may be too old to have a worker, and covers only the top-level `router`."""

    def __init__(
        self, discovery: Discovery, describe: Callable[[str], Engine], clock: Callable[[], float]
    ) -> None:
        self.describe = describe
        self._discovery = discovery
        self._clock = clock
        # Address -> when it was asked, and what it said.
        self._asked: dict[str, tuple[float, Engine | None]] = {}

    def at(self, url: str) -> Engine | None:
        """An engine that is known at another address too has the name that the survey gives it."""
        surveyed = self._discovery.survey.engines
        if engine := next((e for e in surveyed if e.source == url or url in e.also_at), None):
            return engine
        asked = self._asked.get(url, (0, None))[1]
        return asked and next((e for e in surveyed if e.instance == asked.instance), asked)

    def ask_anew(self, urls: Collection[str]) -> dict[str, Engine]:
        """Those that answer at this moment."""
        for url in urls:
            self._asked.pop(url, None)
        self.ask(urls)
        return {url: engine for url in urls if (engine := self._asked.get(url, (0, None))[1])}

    def serves(self, worker: Listed, model: str) -> bool | None:
        """None if neither the router nor the engine says what it serves."""
        engine = self.at(worker.url)
        if model in worker.models or (engine and engine.model == model):
            return True
        return False if engine or worker.is_named else None

    def forget_old_answers(self) -> None:
        for url, (asked, _) in self._asked.copy().items():
            if self._clock() - asked >= _FRESH_S:
                self._asked.pop(url, None)

    def ask(self, urls: Iterable[str]) -> None:
        """Asks those that were not asked lately, as far as there is time."""
        deadline = self._clock() + _ASK_FOR_S

        def ask(url: str) -> None:
            if self._clock() < deadline:
                try:
                    engine = self.describe(url)
                except KvwatchError:
                    engine = None
                self._asked[url] = (self._clock(), engine)

        with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(ask, {url for url in urls if url not in self._asked}))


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
