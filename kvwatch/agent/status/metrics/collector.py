"""Prometheus metrics, from a new snapshot at each scrape."""

from collections.abc import Callable, Iterator

from prometheus_client import ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

import kvwatch
from kvwatch.agent.inventory.ranks import STOPPED
from kvwatch.agent.status.metrics import canary, engines, gpus, models, requests, switch
from kvwatch.agent.status.metrics.families import gauge, single
from kvwatch.agent.status.snapshot import Snapshot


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
            "Actions, fleet and paging": switch.collect(now),
            "Engines": engines.collect(now, reports),
            "Requests": requests.collect(reports),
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
