"""The canary's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric

from kvwatch.agent.canary_schedule import CanarySchedule
from kvwatch.canary.rounds import Verdict


def collect(canary: CanarySchedule) -> Iterator[Metric]:
    rounds = CounterMetricFamily(
        "kvwatch_canary_rounds", "Canary rounds, by verdict.", labels=["model", "verdict"]
    )
    for model in canary.models():
        for verdict in Verdict:
            rounds.add_metric([model, verdict.value], canary.rounds[model, verdict])
    yield rounds
