"""Makes SGLang's fake transfers harmless.

Health checks and warm-up skip the transfer, so decode reads whatever its pages and metadata row
last held. Any caller can ask for the same. They get no exemption: what they read is zeroed.
"""

from collections.abc import Callable
from typing import Any

import torch

from kvwatch.detectors.handoff.buffers import HandoffBuffers

# How much of what a receiver will read has been zeroed.
_ROW, _PAGES = "row", "row and pages"


class FakeTransfers:
    def __init__(
        self, buffers: HandoffBuffers | None, metadata: Any, after_forward: Callable[[], None]
    ) -> None:
        """`after_forward` orders the current stream behind the forward pass in flight."""
        # Until a real request has had pages, the pool holds nobody's data.
        self.pool_used = False
        self._buffers = buffers
        self._metadata = metadata
        self._after_forward = after_forward

    def offered(self, receiver: Any, page_ids: Any, row: int, state_indices: Any) -> None:
        """Zeroes on the scheduler's stream, which the next forward pass waits for.

        RDMA follows no stream, but the engine reads page ids back through this same stream before
        it offers them to prefill. So the zeroing cannot land on a later owner's KV.
        """
        self._zero_row(receiver, row)
        if self._buffers is None:
            return
        self._after_forward()
        self._buffers.zero(page_ids, state_indices)
        receiver._kvwatch = _ROW if self._buffers.has_unknown_state else _PAGES

    def is_harmless(self, decode_req: Any) -> bool:
        receiver = decode_req.kv_receiver
        zeroed = getattr(receiver, "_kvwatch", None)
        if not self.pool_used or zeroed == _PAGES:
            return True
        # The first token comes from the row, so a health check never shows what its page holds.
        if zeroed is None:  # `offered` failed, or is not attached
            self._zero_row(receiver, decode_req.metadata_buffer_index)
        return decode_req.req.sampling_params.max_new_tokens in (0, 1)

    def _zero_row(self, receiver: Any, row: int) -> None:
        rows = len(self._metadata.bootstrap_room)
        with torch.inference_mode():
            for buffer in vars(self._metadata).values():
                if isinstance(buffer, torch.Tensor) and buffer.shape[:1] == (rows,):
                    buffer[row] = 0
        receiver._kvwatch = _ROW
