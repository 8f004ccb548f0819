"""Tells which engine is behind each of a router's workers."""

import concurrent.futures
from collections.abc import Callable, Collection, Iterable

from kvwatch.agent.actions.router.api import Listed
from kvwatch.agent.inventory.discovery import Discovery
from kvwatch.core.errors import KvwatchError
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
