"""Short ways to make a family of Prometheus series."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from kvwatch.agent.process.urgency import giving_way
from kvwatch.core.reports import EngineFacts

RANK = ("model", "engine", "role", "rank")


def gauge(name: str, text: str, labels: Sequence[str] = ()) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvwatch_{name}", text, labels=labels)


def counter(name: str, text: str, labels: Sequence[str] = ()) -> CounterMetricFamily:
    return CounterMetricFamily(f"kvwatch_{name}", text, labels=labels)


def single(name: str, text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvwatch_{name}", text, value=value)


def labelled(
    name: str,
    text: str,
    labels: Sequence[str],
    values: Mapping[Any, float] | Iterator[tuple[Sequence[str], float]],
) -> GaugeMetricFamily:
    """Give many values as an iterator: making or freeing a large dict lets no other thread run."""
    family = gauge(name, text, labels)
    for names, value in giving_way(values if isinstance(values, Iterator) else values.items(), 200):
        family.add_metric(names, value)
    return family


def of_rank(facts: EngineFacts, *more: str) -> list[str]:
    return [facts.model, facts.engine, facts.role, str(facts.rank), *more]
