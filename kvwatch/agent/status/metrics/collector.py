"""Prometheus metrics from a new snapshot at each scrape, written a few samples at a time."""

import copy
import io
import itertools
from collections.abc import Callable, Iterator

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric, Sample
from prometheus_client.registry import Collector

import kvwatch
from kvwatch.agent.inventory.ranks import STOPPED
from kvwatch.agent.process.urgency import give_way
from kvwatch.agent.status.metrics import canary, engines, gpus, models
from kvwatch.agent.status.metrics.families import gauge, single
from kvwatch.agent.status.snapshot import Snapshot

_SAMPLES_AT_ONCE = 200
_PIECE_BYTES = 1 << 16


class AgentCollector(Collector):
    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        for families in self.topics().values():
            yield from families

    def topics(self) -> dict[str, Iterator[Metric]]:
        """The titles are those of the reference page."""
        now = self._snapshot()
        reports = [rank.report for rank in now.ranks if rank.state != STOPPED]
        return {
            "Models": models.collect(now),
            "Actions, fleet and paging": models.of_the_switch(now),
            "Engines": engines.collect(now, reports),
            "Requests": engines.of_requests(reports),
            "Canary": canary.collect(now),
            "GPUs": gpus.collect(now, reports),
            "The agent": self._itself(now),
        }

    def _itself(self, now: Snapshot) -> Iterator[Metric]:
        labels = ["deployment", "agent", "url", "version"]
        names = [now.config.deployment, now.node.name, now.config.public_url(), kvwatch.__version__]
        yield gauge("agent_info", "1, with the agent's name and its address.", labels, [(names, 1)])
        text = "0 once work on findings or latches has hung for a minute, as on a dead disk."
        yield single("agent_working", text, now.is_working)
        yield from self._process.collect()


class _Slice(Collector):
    def __init__(self, family: Metric, samples: list[Sample]) -> None:
        self._family = copy.copy(family)
        self._family.samples = samples

    def collect(self) -> list[Metric]:
        return [self._family]


def pieces(collector: Collector) -> Iterator[bytes]:
    piece = io.BytesIO()
    for family in collector.collect():
        samples, is_first = iter(family.samples), True
        while (some := list(itertools.islice(samples, _SAMPLES_AT_ONCE))) or is_first:
            text = generate_latest(_Slice(family, some))
            # Only a family's first slice keeps its HELP and TYPE lines.
            piece.write(text if is_first else text.split(b"\n", 2)[2])
            is_first = False
            if piece.tell() >= _PIECE_BYTES:
                yield piece.getvalue()
                piece = io.BytesIO()
            give_way()
    yield piece.getvalue()
