"""What one rank hands over: the attention buffers, and the state that some models send too."""

import dataclasses
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device.buffers import PagedBuffers
from kvwatch.detectors.device.checksum import ALGORITHM, ChecksumJob, Span
from kvwatch.detectors.device.digest import Digester
from kvwatch.detectors.device.streams import Stream, bridge_to
from kvwatch.detectors.interface import Ids

# For each kind of state, its page ids.
StateIds = Sequence[Ids | None] | None


@dataclass(frozen=True)
class State:
    kind: str
    # Its place among the engine's kinds.
    number: int
    buffers: PagedBuffers


class HandoffBuffers:
    def __init__(
        self,
        kv: PagedBuffers,
        layers: list[int],
        page_size: int,
        states: Sequence[State],
        stream: Stream,
        *,
        has_unknown_state: bool = False,
        heads: int | None = None,
    ) -> None:
        """`states` are addressed by plain page ids. A page holds tokens of so many `heads` each."""
        self.stream = stream
        # The longest wait for the stream that has been in vain since it last answered.
        self.waited_in_vain_s = 0.0
        self.page_size, self.heads = page_size, heads
        self.kv_layout = layout_of(kv.shape, layers, page_size)
        self.has_state = bool(states) or has_unknown_state
        self.has_unknown_state = has_unknown_state
        self.kv = Digester(kv, tokens=page_size)
        by_head = kv.divided(page_size * heads) if heads else None
        self.by_head = Digester(by_head) if by_head else None
        self.states = {Digester(state.buffers, n): state for n, state in enumerate(states, 1)}

    def warm_up(self) -> None:
        """Load every kernel now: a load in mid-service can run out of memory."""
        digesters = filter(None, (self.kv, self.by_head, *self.states))
        spans = [_span(digester, [0]) for digester in digesters]
        spans += [dataclasses.replace(span, is_part=True) for span in spans]
        for full in (False, True):
            self.checksum(spans, PromptId(0, 0), full=full).wait()

    def warm_up_zeroing(self) -> None:
        for digester in (self.kv, *self.states):
            digester.warm_up_zeroing()

    def checksum(self, spans: Sequence[Span], prompt: PromptId, *, full: bool) -> ChecksumJob:
        return ChecksumJob(self.stream, spans, prompt, full=full)

    def zero(self, page_ids: Ids, state_indices: StateIds) -> None:
        """Enqueues that on the current stream."""
        for span in (self.kv_span(page_ids), *self.state_spans(state_indices)):
            span.digester.zero(bridge_to(self.kv.buffers.words.device).upload(span.pages))

    def kv_span(self, page_ids: Ids, position: int = 0) -> Span:
        return _span(self.kv, page_ids, position)

    def state_spans(self, state_indices: StateIds) -> list[Span]:
        given = dict(enumerate(state_indices or ()))
        return [
            _span(digester, page_ids)
            for digester, state in self.states.items()
            if (page_ids := given.get(state.number)) is not None
        ]

    def state_layout(self, spans: Sequence[Span]) -> int:
        """Includes the page counts, as the engine trims state lists that differ in length."""
        states = self.states.values()
        counts = [([*self.states].index(span.digester), len(span.pages)) for span in spans]
        return layout_of(([s.kind for s in states], [s.buffers.shape for s in states]), counts)


def _span(digester: Digester, page_ids: Ids, position: int = 0) -> Span:
    pages = digester.buffers.bounded(page_ids)
    return Span(digester, pages, np.arange(position, position + len(pages)))


def layout_of(*parts: object) -> int:
    return zlib.crc32(repr((ALGORITHM, parts)).encode()) or 1
