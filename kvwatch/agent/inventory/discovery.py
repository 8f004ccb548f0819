"""Keeps a survey of the engines that the agent was pointed at."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvwatch.agent.config.schema import LiveConfig
from kvwatch.agent.config.values import revealed
from kvwatch.agent.inventory import locate
from kvwatch.agent.model.members import Member
from kvwatch.agent.model.state import ModelState, StateCell
from kvwatch.engines import versions
from kvwatch.engines.discovery import survey
from kvwatch.engines.http import Client, OtherKey
from kvwatch.engines.model import Survey

_EVERY_S = 15.0
# An engine that does not answer may be starting, and should be judged before it gets traffic.
_RETRY_S = 1.0


@dataclass(eq=False)
class Discovery:
    config: LiveConfig
    client: Client
    cell: StateCell
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        # None until the first survey is done.
        self.latest: Survey | None = None
        self._lock = threading.Lock()
        self._surveyed = self._retried = self.clock()

    @property
    def survey(self) -> Survey:
        return self.latest or Survey()

    def step(self) -> None:
        now = self.clock()
        if self.latest is None or now - self._surveyed >= _EVERY_S:
            self.refresh()
        elif self.latest.unreadable and now - self._retried >= _RETRY_S:
            silent, router = set(self.latest.unreadable), self.config.current.router
            found = self._read(router if router in silent else None, silent - {router or ""})
            self._retried = self.clock()
            if found.engines:
                self.refresh()

    def refresh(self) -> Survey:
        """Engines that the switch has taken off the router are read too, but not missed."""
        with self._lock:
            config, states = self.config.current, self.cell.state.models.values()
            out = (w for s in states if s.is_out_everywhere for w in s.workers.values() if w.out)
            removed = [worker.url for worker in out if worker.url not in config.engines]
            found = self._read(config.router, [*config.engines, *removed])
            missed = {url: why for url, why in found.unreadable.items() if url not in removed}
            self.latest = Survey(found.engines, missed, found.unrouted)
            self._surveyed = self._retried = self.clock()
            return self.latest

    def find(self, state: ModelState, members: Iterable[Member]) -> Survey:
        """Every engine of a model, while the router may list none.

        `unreadable` has those that are known to be the model's and did not answer.
        """
        config, model = self.config.current, state.name
        told = [each for m in members for each in locate.told_by(m) if each.engine.model == model]
        # The router's addresses come first, as an engine is known by the first one that reaches it.
        urls = [worker.url for worker in state.workers.values() if worker.out]
        urls += [url for each in told if (url := each.engine.url) and url in each.urls]
        found = self._read(config.router, [*urls, *config.engines])
        engines = [engine for engine in found.engines if engine.model == model]
        unreadable = {url: why for url, why in found.unreadable.items() if url in urls}

        known = locate.Known(engines)
        missing = [each for each in told if not known.get(each)]
        located = locate.locate(self.client, missing)
        engines += {engine.instance: engine for engine in located.values()}.values()
        for each in missing:
            if each not in located and not unreadable.keys() & set(each.urls):
                unreadable[each.engine.name] = locate.NOT_FOUND
        engines = locate.facing_outward(self.client, config, engines)
        return Survey(
            [versions.assume(e, config.preflight.assume_version) for e in engines], unreadable
        )

    def _read(self, router: str | None, engine_urls: Iterable[str]) -> Survey:
        key = OtherKey("switch.router_key", revealed(self.config.current.switch.router_key))
        return survey(self.client, router, engine_urls, router_key=key)
