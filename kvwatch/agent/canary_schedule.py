"""Runs each model's canary when it is due and affordable."""

import collections
import logging
import random
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvwatch.agent.config import Config
from kvwatch.agent.lookout import Lookout
from kvwatch.canary.rounds import Canary, Round, Verdict
from kvwatch.core.errors import KvwatchError
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.folder import Folder
from kvwatch.survey.client import Client
from kvwatch.survey.engines import UNIFIED, Engine

log = logging.getLogger("kvwatch")

_INCONCLUSIVE_RETRY_S = 120.0
_KINDS = {Verdict.LEAK: Kind.CANARY_LEAK, Verdict.ANOMALY: Kind.CANARY_ANOMALY}


@dataclass(frozen=True)
class Finished:
    result: Round
    time: float


class CanarySchedule:
    def __init__(
        self,
        config: Config,
        folder: Folder,
        client: Client,
        lookout: Lookout,
        report: Callable[[Finding], None],
        is_disabled: Callable[[str], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.latest: dict[str, Finished] = {}
        self.rounds: collections.Counter[tuple[str, Verdict]] = collections.Counter()
        # Whether this agent is the one that runs a model's canary.
        self.may_run: Callable[[str], bool] = lambda model: True
        self._config = config
        self._folder = folder
        self._client = client
        self._lookout = lookout
        self._report = report
        self._is_disabled = is_disabled
        self._clock = clock
        self._next_round: dict[str, float] = {}

    @property
    def idle_because(self) -> str | None:
        if not self._config.canary.enabled:
            return "switched off"
        engines = self._lookout.survey.engines
        if not self._config.router and not any(engine.role == UNIFIED for engine in engines):
            return "no router to send it through (--router)"
        return None if engines else "no engine has answered yet"

    def models(self) -> list[str]:
        return sorted({*list(self.latest), *(e.model for e in self._lookout.survey.engines)})

    def verify(self, model: str, engines: Sequence[Engine]) -> Round:
        """One round, straight at the engines of a disabled model. It reports no finding."""
        return Round(model, detail="no probe can pass the engines' latch")

    def step(self) -> None:
        """Blocks for the length of a round."""
        if self.idle_because:
            return
        for model in sorted({engine.model for engine in self._lookout.survey.engines}):
            due = self._clock() >= self._next_round.get(model, float("-inf"))
            if self.may_run(model) and due and not self._is_disabled(model):
                self._run(model)

    def _run(self, model: str) -> None:
        config = self._config
        self._next_round[model] = self._clock() + config.canary.interval_s
        # Limits are read afresh: stale ones could make a mended engine look anomalous.
        survey = self._lookout.refresh()
        engines = [engine for engine in survey.engines if engine.model == model]
        url = config.router or next((e.source for e in engines if e.role == UNIFIED), None)
        if url is None:
            return
        canary = Canary(self._client, url, model, engines, plant_tokens=config.canary.plant_tokens)
        try:
            result = canary.run(list(survey.unreadable))
        except KvwatchError as error:
            result = Round(model, detail=str(error))
        self._next_round[model] = self._clock() + self._pause_after(result)
        log.info("Canary for %r: %s (%s)", model, result.verdict.value, result.detail)
        if kind := _KINDS.get(result.verdict):
            probe = next(probe for probe in result.probes if probe.verdict is result.verdict)
            counts = {"prompt_tokens": probe.prompt_tokens, "planted_tokens": result.planted_tokens}
            self._report(
                Finding(
                    kind=kind,
                    detail=result.detail,
                    model=model,
                    node=socket.gethostname(),
                    peer=url,
                    build=", ".join(sorted({f"sglang {engine.version}" for engine in engines})),
                    counts=counts,
                )
            )
        self.rounds[model, result.verdict] += 1
        self.latest[model] = Finished(result, time.time())

    def _pause_after(self, result: Round) -> float:
        canary = self._config.canary
        interval = canary.interval_s
        if result.verdict is Verdict.INCONCLUSIVE:
            interval = min(interval, _INCONCLUSIVE_RETRY_S)
        affordable = 3600 * result.tokens_spent / canary.tokens_per_hour
        return max(interval, affordable) * random.uniform(1.0, 1.2)
