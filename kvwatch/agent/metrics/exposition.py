"""Prometheus's text format, written a few samples at a time to give other threads a turn."""

import copy
import io
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvwatch.agent.process.urgency import give_way

_SAMPLES_AT_ONCE = 200
_PIECE_BYTES = 1 << 16


class _Slice(Collector):
    """It takes its samples out of the family. Freeing them all at once would stop every thread."""

    def __init__(self, family: Metric) -> None:
        self._family = copy.copy(family)
        self._family.samples = family.samples[:_SAMPLES_AT_ONCE]
        del family.samples[:_SAMPLES_AT_ONCE]

    def collect(self) -> list[Metric]:
        return [self._family]


def pieces(collector: Collector) -> Iterator[bytes]:
    piece = io.BytesIO()
    for family in collector.collect():
        for first in range(0, len(family.samples) or 1, _SAMPLES_AT_ONCE):
            text = generate_latest(_Slice(family))
            # Only a family's first slice keeps its HELP and TYPE lines.
            piece.write(text.split(b"\n", 2)[2] if first else text)
            if piece.tell() >= _PIECE_BYTES:
                yield piece.getvalue()
                piece = io.BytesIO()
            give_way()
    yield piece.getvalue()
