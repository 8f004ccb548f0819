"""One rank's KV pool: the attention buffers, and the state that some models send beside them."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvwatch.core.stamp import PromptId
from kvwatch.engine_hooks.buffers import from_columns
from kvwatch.engine_hooks.checksum import ALGORITHM, Job, Span
from kvwatch.engine_hooks.digest import Digester
from kvwatch.engine_hooks.stream import Stream

# State whose transfer indices are plain page ids. Other kinds encode ranges or ring rows in them.
_PAGED_STATE = {"mamba", "swa", "dsa", "minimax_index_k", "block_scale", "block_scale_swa"}


class Pool:
    """Built from the `KVArgs` that the engine gave its transport."""

    def __init__(self, kv_args: Any, device: torch.device, stream: Stream) -> None:
        self.stream = stream
        self.kv = from_columns(
            device, kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens
        )
        layers = list(getattr(kv_args, "kv_layer_ids", None) or ())
        self.kv_layout = _layout(self.kv.shape, layers, kv_args.page_size)
        self._kv = Digester(self.kv)

        kinds = [kind.value for kind in getattr(kv_args, "state_types", ())]
        self.has_state = bool(kinds)
        self.state_known = set(kinds) <= _PAGED_STATE
        columns = (kv_args.state_data_ptrs, kv_args.state_data_lens, kv_args.state_item_lens)
        states = zip(*columns, strict=True) if kinds and self.state_known else ()
        self._state = [
            Digester(from_columns(device, *state), component)
            for component, state in enumerate(states, 1)
        ]
        self._state_shape = (kinds, [state.buffers.shape for state in self._state])

    def warm_up(self) -> None:
        """Load every kernel now: a load in mid-service can run out of memory."""
        page = np.zeros(1, dtype=np.int64)
        spans = [Span(digester, page) for digester in (self._kv, *self._state)]
        for full in (False, True):
            self.checksum(spans, PromptId(0, 0), full=full).wait()

    def checksum(self, spans: Sequence[Span], prompt: PromptId, *, full: bool) -> Job:
        return Job(self.stream, spans, prompt, full=full)

    def kv_span(self, page_ids: Any, position: int = 0) -> Span:
        return Span(self._kv, self.kv.bounded(page_ids), position)

    def state_spans(self, state_indices: Sequence[Any] | None) -> list[Span]:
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
