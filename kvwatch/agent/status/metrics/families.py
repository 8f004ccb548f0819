"""Short ways to make a family of Prometheus series."""

from collections.abc import Iterable, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, Sample

from kvwatch.core.reports import EngineFacts

RANK = ("model", "engine", "role", "rank")
# Each is the labels' values and then the number. They are read once, and only as they are written
# out: making or freeing a long list would stop every thread.
Rows = Iterable[tuple[Sequence[str], float]]


def gauge(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _with(GaugeMetricFamily(f"kvwatch_{name}", text, labels=labels), "", labels, rows)


def counter(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    family = CounterMetricFamily(f"kvwatch_{name}", text, labels=labels)
    return _with(family, "_total", labels, rows)


def single(name: str, text: str, value: float) -> Metric:
    return gauge(name, text, (), [((), value)])


def of_rank(facts: EngineFacts, *more: str) -> list[str]:
    return [facts.model, facts.engine, facts.role, str(facts.rank), *more]


def _with(family: Metric, suffix: str, labels: Sequence[str], rows: Rows) -> Metric:
    name = family.name + suffix
    samples = (Sample(name, dict(zip(labels, names, strict=True)), value) for names, value in rows)
    family.samples = samples  # type: ignore[assignment]
    return family
