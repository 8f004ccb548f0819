"""Reads the standard `OTEL_*` variables. The SDK is not even imported while they ask nothing."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from kvwatch.core.messages import log

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

SIGNALS = ("traces", "metrics", "logs")
PROTOCOLS = ("http/protobuf", "grpc")


def wanted(variables: Mapping[str, str]) -> dict[str, str]:
    """Each signal that is to be sent, and its protocol."""

    def read(*names: str) -> str:
        values = (variables.get(f"OTEL_{name.upper()}", "").strip().lower() for name in names)
        return next(filter(None, values), "")

    found = {}
    for signal in () if read("sdk_disabled") == "true" else SIGNALS:
        endpoint = read(f"exporter_otlp_{signal}_endpoint", "exporter_otlp_endpoint")
        named = read(f"{signal}_exporter") or ("otlp" if endpoint else "none")
        protocol = read(f"exporter_otlp_{signal}_protocol", "exporter_otlp_protocol")
        if "otlp" not in named.replace(" ", "").split(","):
            if named != "none":
                log.error("No %s are sent: OTEL_%s_EXPORTER must be otlp", signal, signal.upper())
        elif protocol not in ("", *PROTOCOLS):
            log.error("No %s are sent: the OTLP protocol must be http/protobuf or grpc", signal)
        else:
            found[signal] = protocol or PROTOCOLS[0]
    return found


@contextlib.contextmanager
def exporting(metrics: "Collector | None", resource: Mapping[str, str]) -> Iterator[None]:
    """A bad variable is logged and costs only its signal: protection must still start."""
    signals = wanted(os.environ)
    if metrics is None:
        signals.pop("metrics", None)
    if not signals:
        yield
        return
    from kvwatch.telemetry.providers import Providers

    with contextlib.closing(Providers(resource)) as providers:
        for signal, protocol in signals.items():
            try:
                providers.start(signal, protocol, metrics)
            except Exception as error:
                # Its text may quote OTEL_EXPORTER_OTLP_HEADERS.
                log.error("No %s are sent: an OTEL_ variable is bad (%s)", signal, _kind(error))
        yield


def _kind(error: Exception) -> str:
    return (
        f"{error.strerror}: {error.filename}"
        if isinstance(error, OSError)
        else type(error).__name__
    )
