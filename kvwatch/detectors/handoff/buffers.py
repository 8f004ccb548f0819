"""What one rank hands over: the attention buffers, and the state that some models send too."""

import zlib
from collections.abc import Sequence

import numpy as np

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device.buffers import PagedBuffers
from kvwatch.detectors.device.checksum import ALGORITHM, ChecksumJob, Span
from kvwatch.detectors.device.digest import Digester
from kvwatch.detectors.device.streams import Stream
from kvwatch.detectors.interface import Ids

# For each kind of state, its page ids.
StateIds = Sequence[Ids | None] | None


class HandoffBuffers:
    def __init__(
        self,
        kv: PagedBuffers,
        layers: list[int],
        page_size: int,
        state_kinds: list[str],
        states: Sequence[PagedBuffers],
        stream: Stream,
    ) -> None:
        """`states` is empty unless every kind of state is addressed by plain page ids."""
        self.stream = stream
        self.kv = kv
        self.kv_layout = _layout(kv.shape, layers, page_size)
        self.has_state = bool(state_kinds)
        self.state_known = bool(states) or not state_kinds
        self._kv = Digester(kv)
        self._state = [Digester(state, component) for component, state in enumerate(states, 1)]
        self._state_shape = (state_kinds, [state.shape for state in states])

    def warm_up(self) -> None:
        """Load every kernel now: a load in mid-service can run out of memory."""
        page = np.zeros(1, dtype=np.int64)
        spans = [Span(digester, page) for digester in (self._kv, *self._state)]
        for full in (False, True):
            self.checksum(spans, PromptId(0, 0), full=full).wait()

    def checksum(self, spans: Sequence[Span], prompt: PromptId, *, full: bool) -> ChecksumJob:
        return ChecksumJob(self.stream, spans, prompt, full=full)

    def kv_span(self, page_ids: Ids, position: int = 0) -> Span:
        return Span(self._kv, self.kv.bounded(page_ids), position)

    def state_spans(self, state_indices: StateIds) -> list[Span]:
        return [
            Span(digester, digester.buffers.bounded(page_ids))
            for digester, page_ids in zip(self._state, state_indices or (), strict=False)
            if page_ids is not None
        ]

    def state_layout(self, spans: Sequence[Span]) -> int:
        """Includes the page counts, as the engine trims state lists that differ in length."""
        counts = [(self._state.index(span.digester), len(span.pages)) for span in spans]
        return _layout(self._state_shape, counts)


def _layout(*parts: object) -> int:
    return zlib.crc32(repr((ALGORITHM, parts)).encode()) or 1
