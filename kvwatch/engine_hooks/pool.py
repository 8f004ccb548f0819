"""One rank's KV pool: the attention buffers, and the state that some models send beside them."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvwatch.core.stamp import PromptId
from kvwatch.engine_hooks.buffers import PagedBuffers, Region
from kvwatch.engine_hooks.checksum import ALGORITHM, Hasher, Span
from kvwatch.engine_hooks.stream import Stream

# State whose transfer indices are plain page ids. Other kinds encode ranges or ring rows in them.
_PAGED_STATE = {"mamba", "swa", "dsa", "minimax_index_k", "block_scale", "block_scale_swa"}


class Pool:
    """Built from the `KVArgs` that the engine gave its transport."""

    def __init__(self, kv_args: Any, device: torch.device, stream: Stream) -> None:
        def buffers(*columns: Sequence[int]) -> PagedBuffers:
            return PagedBuffers([Region(*row) for row in zip(*columns, strict=True)], device)

        self.device = device
        self.hasher = Hasher(device, stream)
        self.kv = buffers(kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens)
        layers = list(getattr(kv_args, "kv_layer_ids", None) or ())
        self.kv_layout = _layout(self.kv.shape, layers, kv_args.page_size)

        kinds = [kind.value for kind in getattr(kv_args, "state_types", ())]
        self.has_state = bool(kinds)
        self.state_known = set(kinds) <= _PAGED_STATE
        self._state = [
            buffers(kv_args.state_data_ptrs[i], kv_args.state_data_lens[i], lengths)
            for i, lengths in enumerate(
                kv_args.state_item_lens if kinds and self.state_known else ()
            )
        ]
        self._state_shape = (kinds, [component.shape for component in self._state])

    def warm_up(self) -> None:
        """Load every kernel now: a load in mid-service can run out of memory."""
        page = np.zeros(1, dtype=np.int64)
        spans = [Span(buffers, page) for buffers in (self.kv, *self._state)]
        for full in (False, True):
            self.hasher.start(spans, PromptId(0, 0), full=full).wait()

    def kv_span(self, page_ids: Any, position: int = 0) -> Span:
        return Span(self.kv, self.kv.bounded(page_ids), position)

    def state_spans(self, state_indices: Sequence[Any] | None) -> list[Span]:
        return [
            Span(buffers, buffers.bounded(page_ids), component=1 + i)
            for i, (buffers, page_ids) in enumerate(
                zip(self._state, state_indices or (), strict=False)
            )
            if page_ids is not None
        ]

    def state_layout(self, spans: Sequence[Span]) -> int:
        """Includes the page counts, as the engine trims state lists that differ in length."""
        return _layout(self._state_shape, [(span.component, len(span.pages)) for span in spans])


def _layout(*parts: object) -> int:
    return zlib.crc32(repr((ALGORITHM, parts)).encode()) or 1
