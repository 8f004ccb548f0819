"""Short ways to make a family of Prometheus series."""

from collections.abc import Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from kvwatch.core.reports import EngineFacts

RANK = ("model", "engine", "role", "rank")


def gauge(name: str, text: str, labels: Sequence[str] = ()) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvwatch_{name}", text, labels=labels)


def counter(name: str, text: str, labels: Sequence[str] = ()) -> CounterMetricFamily:
    return CounterMetricFamily(f"kvwatch_{name}", text, labels=labels)


def of_rank(facts: EngineFacts, *more: str) -> list[str]:
    return [facts.model, facts.engine, facts.role, str(facts.rank), *more]
