"""Keeps a survey of the engines that the agent was pointed at."""

import threading
import time
from collections.abc import Callable, Iterable

from kvwatch.agent.config import Config
from kvwatch.agent.settings.values import revealed
from kvwatch.survey import live
from kvwatch.survey.client import Client, OtherKey
from kvwatch.survey.engines import Survey

_EVERY_S = 15.0
# An engine that does not answer may be starting, and should be judged before it gets traffic.
_RETRY_S = 1.0


class Lookout:
    def __init__(
        self, config: Config, client: Client, clock: Callable[[], float] = time.monotonic
    ) -> None:
        # None until the first survey is done.
        self.latest: Survey | None = None
        # Engines that the switch has taken off the router. They are not missed if they are gone.
        self.removed: Callable[[], list[str]] = list
        self.config = config
        self._client = client
        self._clock = clock
        self._lock = threading.Lock()
        self._surveyed = self._retried = clock()

    @property
    def survey(self) -> Survey:
        return self.latest or Survey()

    def step(self) -> None:
        now = self._clock()
        if self.latest is None or now - self._surveyed >= _EVERY_S:
            self.refresh()
        elif self.latest.unreadable and now - self._retried >= _RETRY_S:
            silent, router = set(self.latest.unreadable), self.config.router
            found = self.read(router if router in silent else None, silent - {router or ""})
            self._retried = self._clock()
            if found.engines:
                self.refresh()

    def read(self, router: str | None, engine_urls: Iterable[str]) -> Survey:
        """A survey with the agent's keys, which is not kept."""
        key = OtherKey("switch.router_key", revealed(self.config.switch.router_key))
        return live.survey(self._client, router, engine_urls, router_key=key)

    def refresh(self) -> Survey:
        with self._lock:
            config = self.config
            removed = [url for url in self.removed() if url not in config.engines]
            found = self.read(config.router, [*config.engines, *removed])
            missed = {url: why for url, why in found.unreadable.items() if url not in removed}
            self.latest = Survey(found.engines, missed, found.unrouted)
            self._surveyed = self._retried = self._clock()
            return self.latest
