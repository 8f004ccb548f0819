"""A handoff's checksum: the sum of its pages' digests, each bound to the prompt and its position.

Being a sum, it does not depend on how the handoff was cut into chunks.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from kvwatch.core.stamp import CHECKSUM_BITS, Checksum, PromptId
from kvwatch.detectors.device.digest import Digester
from kvwatch.detectors.device.layout import Terms
from kvwatch.detectors.device.streams import Stream, Upload
from kvwatch.detectors.interface import Int64s

# Part of every layout. Raise it when the value changes, and mixed fleets will compare counts only.
ALGORITHM = 2
_ZERO = np.zeros(1, dtype=np.int64)


@dataclass(frozen=True)
class Span:
    """Pages of one handoff, and the place of each in it."""

    digester: Digester
    pages: Int64s
    places: Int64s
    # Other ranks send the other buffers of these places, and the sums are to be added. Otherwise
    # each digest is raised by 1, so that a page of zeroes counts.
    is_part: bool = False


def finish(layout: int, total: int) -> Checksum:
    """Every input bit reaches the top bits of the sum, so those are kept."""
    return Checksum(layout, total % 2**64 >> 64 - CHECKSUM_BITS)


class ChecksumJob:
    """One copy to the device, one launch for each span, and one copy back, at any length."""

    def __init__(
        self, stream: Stream, spans: Sequence[Span], prompt: PromptId, *, full: bool
    ) -> None:
        seed, sample = prompt.crc << 32 | prompt.tokens, None if full else prompt.crc

        def add_up(upload: Upload) -> torch.Tensor:
            columns = (column for span in spans for column in (span.pages, span.places))
            job, first = upload(np.concatenate([_ZERO, *columns])), 1
            for span in spans:
                if count := len(span.pages):
                    span.digester.add(Terms(job, first, count, seed, not span.is_part), sample)
                first += 2 * count
            return job[0]

        self._pending = stream.submit(add_up)

    def poll(self, patience_s: float = 0) -> int | None:
        """The sum, if it is complete within that time."""
        until = time.perf_counter() + patience_s
        while not self._pending.ready():
            if time.perf_counter() >= until:
                return None
        return self._pending.result()

    def wait(self) -> int:
        return self._pending.result()
