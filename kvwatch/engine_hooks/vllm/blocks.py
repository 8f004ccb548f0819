"""vLLM's block pool, as the ledger sees it.

A block that nobody references stays in the prefix cache, if it has a hash, until it is handed out
again. Only then is it freed in the ledger's sense.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvwatch.detectors.interface import PoolSpec, Seq
from kvwatch.engine_hooks.vllm.record import RequestView

KV = "kv"
# Beside the running requests: those whose blocks are being loaded, or are kept for a peer to read.
_ROWS_OF_HANDOFFS = 4096


class Blocks:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._pool = scheduler, scheduler.kv_cache_manager.block_pool
        (self._manager,) = scheduler.kv_cache_manager.coordinator.single_type_managers
        size, pages = int(self._manager.block_size), len(self._pool.blocks) - 1
        held = scheduler.max_num_running_reqs + _ROWS_OF_HANDOFFS * bool(scheduler.connector)
        # vLLM's tables are in the workers, so this one is filled from what they are sent. Row 0 is
        # nobody's. Only the parts that are written take memory.
        self._table = np.zeros((held + 1, scheduler.max_model_len // size + 1), dtype=np.int32)
        self._free_rows = list(range(held, 0, -1))
        self.spec = PoolSpec(
            name=KV,
            pages=pages,
            page_size=size,
            slots=torch.from_numpy(self._table),
            slots_per_page=1,
            has_prefix_cache=bool(self._pool.enable_caching),
            is_by_token=False,
            shares_at_once=True,
        )

    def enter(self, view: RequestView, block_ids: Sequence[int], *, anew: bool) -> None:
        if view.row is None and not view.exemption:
            view.row = self._free_rows.pop() if self._free_rows else None
            view.exemption = None if view.row else "too_many_requests"
        if view.row:
            first = 0 if anew else view.blocks
            view.blocks = first + len(block_ids)
            self._table[view.row, first : view.blocks] = block_ids

    def lists(self, view: RequestView, block_ids: list[int]) -> bool:
        return bool(view.row and self._table[view.row, : view.blocks].tolist() == block_ids)

    def leave(self, view: RequestView) -> None:
        if view.row:
            self._free_rows.append(view.row)
        view.row = None

    def row(self, seq: Seq) -> int | None:
        return seq.row if isinstance(seq, RequestView) else None

    def free_pages(self) -> torch.Tensor:
        """By their counts, as a wrong free can leave the queue with a loop in it."""
        free = [block.block_id for block in self._pool.blocks[1:] if block.ref_cnt <= 0]
        return torch.tensor(free, dtype=torch.int64)

    def set_free_pages(self, pages: torch.Tensor) -> None:
        self._pool.evict_blocks(set(pages.tolist()))
        self.recount()

    def has_queued_frees(self) -> bool:
        """Those that vLLM has put off keep their references, and come later like any others."""
        return False

    def evict_cache(self) -> None:
        self._pool.evict_blocks(set(self.free_pages().tolist()))

    def recount(self) -> None:
        """Set each block's references from the requests' own lists, and queue those with none."""
        put_off = (blocks for _, blocks in self._scheduler.deferred_frees)
        held = itertools.chain(*self._manager.req_to_blocks.values(), *put_off)
        counts = collections.Counter(block.block_id for block in held)
        for block in self._pool.blocks[1:]:
            block.ref_cnt = counts[block.block_id]
            block.prev_free_block = block.next_free_block = None
        free = [block for block in self._pool.blocks[1:] if not block.ref_cnt]
        self._pool.free_block_queue.__init__(sorted(free, key=lambda b: b.block_hash is not None))
