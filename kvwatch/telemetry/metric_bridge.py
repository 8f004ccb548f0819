"""Offers a Prometheus collector's series to OpenTelemetry, under the same names."""

import functools

from opentelemetry.metrics import CallbackOptions, Meter, Observation
from prometheus_client.core import Metric
from prometheus_client.registry import Collector


def observe(meter: Meter, collector: Collector) -> None:
    """The collector must yield every family each time, with or without samples."""
    unread: dict[str, Metric] = {}

    def read(name: str, _options: CallbackOptions) -> list[Observation]:
        # Each export asks for each family once, so one collection serves it.
        if name not in unread:
            unread.update((family.name, family) for family in collector.collect())
        return [Observation(float(s.value), s.labels) for s in unread.pop(name).samples]

    for family in collector.collect():
        callbacks, text = [functools.partial(read, family.name)], family.documentation
        if family.type == "counter":
            meter.create_observable_counter(family.name, callbacks, description=text)
        else:
            meter.create_observable_gauge(family.name, callbacks, description=text)
