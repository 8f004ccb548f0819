"""Prometheus's text format, written a few samples at a time to give other threads a turn."""

import copy
import io
import itertools
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric, Sample
from prometheus_client.registry import Collector

from kvwatch.agent.process.urgency import give_way

_SAMPLES_AT_ONCE = 200
_PIECE_BYTES = 1 << 16


class _Slice(Collector):
    def __init__(self, family: Metric, samples: list[Sample]) -> None:
        self._family = copy.copy(family)
        self._family.samples = samples

    def collect(self) -> list[Metric]:
        return [self._family]


def pieces(collector: Collector) -> Iterator[bytes]:
    piece = io.BytesIO()
    for family in collector.collect():
        samples, is_first = iter(family.samples), True
        while (some := list(itertools.islice(samples, _SAMPLES_AT_ONCE))) or is_first:
            text = generate_latest(_Slice(family, some))
            # Only a family's first slice keeps its HELP and TYPE lines.
            piece.write(text if is_first else text.split(b"\n", 2)[2])
            is_first = False
            if piece.tell() >= _PIECE_BYTES:
                yield piece.getvalue()
                piece = io.BytesIO()
            give_way()
    yield piece.getvalue()
