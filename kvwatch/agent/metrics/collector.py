"""Prometheus metrics, computed from the agent's memory at each scrape."""

from collections.abc import Iterator

from prometheus_client import ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

import kvwatch
from kvwatch.agent.canary import metrics as canary_metrics
from kvwatch.agent.engines.ranks import STOPPED
from kvwatch.agent.gpu import metrics as gpu_metrics
from kvwatch.agent.metrics import engines as engine_metrics
from kvwatch.agent.metrics import models as model_metrics
from kvwatch.agent.metrics import requests as request_metrics
from kvwatch.agent.metrics import switch as switch_metrics
from kvwatch.agent.metrics.families import gauge, single
from kvwatch.agent.service import Agent
from kvwatch.agent.views.overview import Overview


class AgentCollector(Collector):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        for families in self.topics().values():
            yield from families

    def topics(self) -> dict[str, Iterator[Metric]]:
        """The titles are those of the reference page."""
        agent, overview = self._agent, Overview(self._agent)
        reports = [rank.report for rank in agent.ranks.all() if rank.state != STOPPED]
        return {
            "Models": model_metrics.collect(agent, overview),
            "Actions, fleet and paging": switch_metrics.collect(agent),
            "Engines": engine_metrics.collect(agent, overview, reports),
            "Requests": request_metrics.collect(reports),
            "Canary": canary_metrics.collect(agent.canary),
            "GPUs": gpu_metrics.collect(agent.gpus, reports),
            "The agent": self._itself(),
        }

    def _itself(self) -> Iterator[Metric]:
        agent = self._agent
        names = {
            "deployment": agent.config.deployment,
            "agent": agent.node.name,
            "url": agent.address(),
            "version": kvwatch.__version__,
        }
        info = gauge("agent_info", "1, with the agent's name and its address.", list(names))
        info.add_metric(list(names.values()), 1)
        yield info
        text = "0 once work on findings or latches has hung for a minute, as on a dead disk."
        yield single("agent_working", text, agent.is_working())
        yield from self._process.collect()
