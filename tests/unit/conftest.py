"""The hooks' tests also run in a lab's environment, so the agent's libraries are imported late."""

import signal

import pytest

from kvwatch.core.folder import Folder
from tests.unit.samples import Clock


@pytest.fixture
def folder():
    folder = Folder.from_environment()
    folder.create()
    return folder


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def kvwatch(capsys, monkeypatch):
    from kvwatch.cli.main import main

    # The lab's commands would keep their handler after the test.
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def kvwatch(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return kvwatch


@pytest.fixture
def record_spans():
    """Starts tracing. What it returns ends it, and gives the spans."""
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from kvwatch.telemetry import tracing
    from kvwatch.telemetry.providers import Providers

    def record():
        exporter, providers = InMemorySpanExporter(), Providers({})
        providers.send_traces(exporter)
        return lambda: providers.close() or exporter.get_finished_spans()

    yield record
    tracing.use(None)
