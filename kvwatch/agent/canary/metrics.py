"""The canary's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvwatch.agent.canary.schedule import CanarySchedule
from kvwatch.agent.canary.timetable import Size
from kvwatch.agent.metrics.families import counter, gauge
from kvwatch.canary.verdicts import ROUND_VERDICTS, Signal, Verdict


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return counter(f"canary_{name}", text, ["model", *labels])


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return gauge(f"canary_{name}", text, ["model", *labels])


def collect(canary: CanarySchedule) -> Iterator[Metric]:
    yield from _spending(canary)
    yield from _deadlines(canary)


def _spending(canary: CanarySchedule) -> Iterator[Metric]:
    rounds = _counter("rounds", "Canary rounds, by verdict.", "verdict")
    probes = _counter("probes", "Results of single signals.", "signal", "verdict")
    tokens = _counter("tokens", "Prompt and output tokens that the canary has spent.")
    busy = _counter("busy_seconds", "Time for which a probe was in flight.")
    share = _gauge("budget_ratio", "The share of each node's time that the canary may take.")
    for model in sorted({*canary.models(), *list(canary.latest)}):
        for verdict in ROUND_VERDICTS:
            rounds.add_metric([model, verdict.value], canary.rounds[model, verdict])
        for signal in Signal:
            for verdict in Verdict:
                count = canary.probes[model, signal, verdict]
                probes.add_metric([model, signal.value, verdict.value], count)
        tokens.add_metric([model], canary.tokens[model])
        busy.add_metric([model], canary.busy_s.get(model, 0))
        share.add_metric([model], canary.config.canary.capacity_share)
    yield from (rounds, probes, tokens, busy, share)


def _deadlines(canary: CanarySchedule) -> Iterator[Metric]:
    deadline = _gauge("deadline_seconds", "Every node gets a round within so long.", "size")
    success = _gauge(
        "last_success_timestamp_seconds",
        "When a round through the node last reached a verdict, or else when it was first seen.",
        *("target", "size"),
    )
    for model, share in canary.shares.items():
        timetable = canary.timetables.get(model)
        if not (timetable and share.lanes):
            continue
        for size in Size:
            deadline.add_metric(
                [model, size.value], timetable.deadline_s(canary.config.canary, size)
            )
            times: dict[str, float] = {}
            nodes = {lane.name: lane.nodes * lane.pinned for lane in share.lanes}
            for name, standing in timetable.lanes.items():
                at = standing.slots[size].concluded or standing.first_seen
                for target in [node.name for node in nodes.get(name, ())] or [name]:
                    times[target] = max(at, times.get(target, at))
            for target, at in times.items():
                success.add_metric([model, target, size.value], canary.clocks.to_wall(at))
    yield from (deadline, success)
