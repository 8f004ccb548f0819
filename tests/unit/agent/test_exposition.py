import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client import metrics as library

from kvwatch.agent.status.metrics import collector


@pytest.mark.parametrize("models", [0, 1, 200, 201, 1500])
def test_metrics_in_pieces_are_what_the_library_writes_at_once(models, monkeypatch):
    monkeypatch.setattr(library, "_use_created", False)
    registry = CollectorRegistry()
    gauge, counter, histogram = (
        kind(kind.__name__, "two\nlines", ["model"], registry=registry)
        for kind in (Gauge, Counter, Histogram)
    )
    for model in range(models):
        gauge.labels(f"a\n{model}").set(model)
        counter.labels(model).inc()
        histogram.labels(model).observe(1)

    pieces = list(collector.pieces(registry))

    assert b"".join(pieces) == generate_latest(registry)
    assert max(map(len, pieces)) < 100_000
