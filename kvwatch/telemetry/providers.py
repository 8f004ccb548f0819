"""The SDK's providers and OTLP exporters. They read the rest of the standard variables."""

import functools
import importlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.logs import SeverityNumber
from opentelemetry.metrics import CallbackOptions, Meter, Observation
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

import kvwatch
from kvwatch.core.messages import one_line
from kvwatch.telemetry import tracing

# For the last export, which a dead collector would otherwise drag out.
_FAREWELL_S = 3.0
_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
    "logs": ("log_exporter", "OTLPLogExporter"),
}
_SEVERITIES = {
    logging.INFO: SeverityNumber.INFO,
    logging.WARNING: SeverityNumber.WARN,
    logging.ERROR: SeverityNumber.ERROR,
    logging.CRITICAL: SeverityNumber.FATAL,
}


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


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK would quote a mistyped header, and with it the collector's key."""
    record.msg = "An entry of OTEL_EXPORTER_OTLP_HEADERS is left out: it must be name=value"
    record.args = ()
    return True


logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)


class _Ids(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        ids = tracing.wanted_ids.get()
        return ids[0] if ids else super().generate_trace_id()

    def generate_span_id(self) -> int:
        ids = tracing.wanted_ids.get()
        return ids[1] if ids else super().generate_span_id()


class _Forwarder(logging.Handler):
    """The message alone: a traceback stays on the node."""

    def __init__(self, provider: LoggerProvider) -> None:
        super().__init__()
        self._logger = provider.get_logger("kvwatch", kvwatch.__version__)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._logger.emit(
                timestamp=int(record.created * 1e9),
                severity_number=_SEVERITIES.get(record.levelno, SeverityNumber.DEBUG),
                severity_text=record.levelname,
                body=one_line(record.getMessage()),
            )
        except Exception:
            self.handleError(record)


class Providers:
    def __init__(self, names: Mapping[str, str]) -> None:
        own: dict[str, str | int] = {
            "service.name": "kvwatch",
            "service.version": kvwatch.__version__,
            "host.name": socket.gethostname(),
            "process.pid": os.getpid(),
        }
        # The variables outrank these.
        self._resource = Resource.create({**own, **names}).merge(OTELResourceDetector().detect())
        self._shutdowns: list[Callable[[], object]] = []
        self._forwarder: _Forwarder | None = None

    def start(self, signal: str, protocol: str, metrics: Collector | None) -> None:
        module, name = _EXPORTERS[signal]
        package = f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}.{module}"
        exporter = getattr(importlib.import_module(package), name)()
        if signal == "traces":
            self.send_traces(exporter)
        elif signal == "logs":
            self.send_logs(exporter)
        elif metrics:
            self.send_metrics(exporter, metrics)

    def close(self) -> None:
        tracing.use(None)
        if self._forwarder:
            logging.getLogger("kvwatch").removeHandler(self._forwarder)
        threads = [threading.Thread(target=end, daemon=True) for end in self._shutdowns]
        deadline = time.monotonic() + _FAREWELL_S
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def send_traces(self, exporter: Any) -> None:
        provider = TracerProvider(
            resource=self._resource, id_generator=_Ids(), shutdown_on_exit=False
        )
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._shutdowns.append(provider.shutdown)
        tracing.use(
            provider.get_tracer("kvwatch", kvwatch.__version__),
            lambda trace_id: provider.sampler.should_sample(
                None, trace_id, ""
            ).decision.is_sampled(),
        )

    def send_logs(self, exporter: Any) -> None:
        provider = LoggerProvider(resource=self._resource, shutdown_on_exit=False)
        provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
        self._shutdowns.append(provider.shutdown)
        self._forwarder = _Forwarder(provider)
        logging.getLogger("kvwatch").addHandler(self._forwarder)

    def send_metrics(self, exporter: Any, metrics: Collector) -> None:
        reader = PeriodicExportingMetricReader(exporter)
        provider = MeterProvider([reader], self._resource, shutdown_on_exit=False)
        self._shutdowns.append(provider.shutdown)
        observe(provider.get_meter("kvwatch", kvwatch.__version__), metrics)
