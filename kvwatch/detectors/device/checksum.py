"""A handoff's checksum: the sum of its pages' digests, each bound to the prompt and its position.

Being a sum, it does not depend on how the handoff was cut into chunks.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from kvwatch.core.stamp import CHECKSUM_BITS, Checksum, PromptId
from kvwatch.detectors.device.digest import Digester
from kvwatch.detectors.device.layout import keys
from kvwatch.detectors.device.streams import Pending, Stream, Upload
from kvwatch.detectors.interface import Int64s

# Part of every layout. Raise it when the value changes, and mixed fleets will compare counts only.
ALGORITHM = 2
# Bounds the memory that one block needs on the device: 8 bytes a page and buffer, a few times over.
BLOCK_PAGES = 1024
# Bounds the launches per poll: a full device queue would block the scheduler.
_BLOCKS_PER_POLL = 16


@dataclass(frozen=True)
class Span:
    """Pages of one handoff, and the place of each in it."""

    digester: Digester
    pages: Int64s
    places: Int64s
    # Other ranks send the other buffers of these places, and the sums are to be added.
    is_part: bool = False


def finish(layout: int, total: int) -> Checksum:
    """Every input bit reaches the top bits of the sum, so those are kept."""
    return Checksum(layout, total % 2**64 >> 64 - CHECKSUM_BITS)


class ChecksumJob:
    """Sampled, it reads each page's ends, and the word of each token that the prompt picks."""

    def __init__(
        self, stream: Stream, spans: Sequence[Span], prompt: PromptId, *, full: bool
    ) -> None:
        self._stream = stream
        self._seed = prompt.crc << 32 | prompt.tokens
        self._sample = None if full else prompt.crc
        self._blocks: Iterator[Span] = (
            replace(span, pages=span.pages[block], places=span.places[block])
            for span in spans
            for block in (
                slice(at, at + BLOCK_PAGES) for at in range(0, len(span.pages), BLOCK_PAGES)
            )
        )
        self._total = 0
        self._pending = self._submit()

    def poll(self) -> int | None:
        """The sum once it is complete. Never waits for the device."""
        if self._pending and self._pending.ready():
            self._advance(self._pending)
        return None if self._pending else self._total

    def wait(self) -> int:
        while self._pending:
            self._advance(self._pending)
        return self._total

    def _advance(self, pending: Pending) -> None:
        self._total += pending.result()
        self._pending = self._submit()

    def _submit(self) -> Pending | None:
        if not (blocks := list(itertools.islice(self._blocks, _BLOCKS_PER_POLL))):
            return None
        return self._stream.submit(
            lambda upload: functools.reduce(torch.add, (self._sum(b, upload) for b in blocks))
        )

    def _sum(self, block: Span, upload: Upload) -> torch.Tensor:
        pages, page_keys = upload(np.stack([block.pages, keys(block.places, self._seed)]))
        digests = block.digester(pages, self._sample, keyed=not block.is_part)
        # The 1 makes a page of zeroes count. In parts it would count once for each.
        return torch.sum((digests + int(not block.is_part)) * page_keys)
