"""Pools of the incident's shape: MLA, 78 layers, 576 bfloat16 values a token."""

from types import SimpleNamespace

import torch

from benchmarks.measures import finish
from kvwatch.detectors.device.streams import side_stream
from kvwatch.detectors.handoff.buffers import HandoffBuffers
from kvwatch.engine_hooks.sglang.transports import handoff_buffers

LAYERS = 78
TOKEN_BYTES = 576 * 2
PAGE_SIZE = 64
PAGE_BYTES = PAGE_SIZE * TOKEN_BYTES


class Buffers:
    """With `overlaid`, all layers lie in the memory of two, each a little further on.

    That gives a pool of hundreds of gigabytes the scattered reads of a real one.
    """

    def __init__(
        self,
        pages: int,
        device: torch.device,
        page_bytes: int = PAGE_BYTES,
        *,
        overlaid: bool = False,
    ) -> None:
        size = (pages + 1) * page_bytes
        step = size // LAYERS // 64 * 64 if overlaid else size
        self.memory = torch.empty(
            (size + step * (LAYERS - 1)) // 8, dtype=torch.int64, device=device
        )
        self.memory.random_()
        self._columns = (
            [self.memory.data_ptr() + layer * step for layer in range(LAYERS)],
            [size] * LAYERS,
            [page_bytes] * LAYERS,
        )

    def get_contiguous_buf_infos(self) -> tuple[list[int], ...]:
        return self._columns

    def registered(self) -> HandoffBuffers:
        """As the hooks see it once the engine has registered it with its transport."""
        kv_args = SimpleNamespace(
            page_size=PAGE_SIZE, state_data_ptrs=[], state_data_lens=[], state_item_lens=[]
        )
        kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens = self._columns
        finish(self.memory.device)
        pool = handoff_buffers(kv_args, self.memory.device, side_stream(self.memory.device))
        pool.warm_up()
        return pool
