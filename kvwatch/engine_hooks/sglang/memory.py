"""The engine's allocators, pools and prefix cache, as the ledger needs them."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from kvwatch.core.reports import ACTIVE, Check
from kvwatch.detectors.device.buffers import PagedBuffers, regions
from kvwatch.detectors.device.checksum import ALGORITHM
from kvwatch.detectors.device.digest import LocalBytes
from kvwatch.detectors.interface import PoolSpec, Sink
from kvwatch.detectors.ledger.pool_ledger import PoolLedger
from kvwatch.detectors.ledger.seals import default_sweep_pages
from kvwatch.detectors.ledger.unacknowledged import Unacknowledged
from kvwatch.support.coverage import DSA_POOL, UNKNOWN_POOL, V4_POOL

KV = "kv"
# By exact class: a subclass may keep its pages somewhere else.
_KNOWN_ALLOCATORS = {
    *("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")
}


def pool_class(scheduler: Any) -> str | None:
    """None unless its allocator and its device are known."""
    allocator = scheduler.token_to_kv_pool_allocator
    allocators = {type(allocator).__name__, type(page_allocator(allocator)).__name__}
    device = scheduler.req_to_token_pool.req_to_token.device
    is_known = allocators <= _KNOWN_ALLOCATORS and device.type in ("cpu", "cuda")
    return type(allocator.get_kvcache()).__name__ if is_known else None


def is_pipelined(scheduler: Any) -> bool:
    return bool(scheduler.pp_group.world_size > 1)


def stages(scheduler: Any) -> list[Any]:
    return [scheduler] if is_pipelined(scheduler) else []


def page_allocator(allocator: Any) -> Any:
    """The one whose slots are in the requests' rows. A sliding window's has numbers of its own."""
    return getattr(allocator, "full_attn_allocator", allocator)


def usage_probe(scheduler: Any) -> Callable[[], float] | None:
    """For another thread: these allocators only take the length of their free lists."""
    allocator = _allocator(scheduler)
    if type(allocator).__name__ not in _KNOWN_ALLOCATORS:
        return None
    return lambda: max(0, int(allocator.size - allocator.available_size()))


def _allocator(scheduler: Any) -> Any:
    return page_allocator(scheduler.token_to_kv_pool_allocator)


def _is_paged(allocator: Any) -> bool:
    return hasattr(allocator, "_release_page_ids")


def allocating(scheduler: Any) -> list[tuple[Any, str]]:
    allocator = _allocator(scheduler)
    names = ("alloc", "alloc_extend", "alloc_decode") if _is_paged(allocator) else ("alloc",)
    return [(allocator, name) for name in names]


def freeing(scheduler: Any) -> list[tuple[Any, str]]:
    return [free_method(_allocator(scheduler))]


def free_method(allocator: Any) -> tuple[Any, str]:
    return allocator, "_release_page_ids" if _is_paged(allocator) else "free"


def clearing(scheduler: Any) -> list[tuple[Any, str]]:
    return [(_allocator(scheduler), "clear")]


def caching(scheduler: Any) -> list[tuple[Any, str]]:
    cache = scheduler.tree_cache  # `checkpoint` is from 0.5.22
    return [(cache, "checkpoint" if hasattr(cache, "checkpoint") else "cache_unfinished_req")]


def covers_pool(memory_tag: str | None) -> bool:
    """Whether the memory saver's pause or resume with this tag applies to the KV pool."""
    return memory_tag in (None, "kv_cache")


def really_frees(allocator: Any) -> bool:
    """Within a group the token allocator's `free` only queues, and is called again at its end."""
    return _is_paged(allocator) or allocator.free_group is None


def free_list(allocator: Any) -> torch.Tensor:
    staged = getattr(allocator, "staged_pages", None)  # from 0.5.20
    rest = [allocator.release_pages] if staged is None else staged
    return torch.cat([allocator.free_pages, *rest])


def set_free_list(allocator: Any, pages: torch.Tensor) -> None:
    if event := getattr(allocator, "_staged_guard_event", None):  # 1.0
        event.synchronize()
    allocator.free_pages = pages
    if hasattr(allocator, "staged_pages"):
        allocator.staged_pages, allocator.num_staged_pages = [], 0
    else:
        allocator.release_pages = pages[:0]


def _is_by_token(kvcache: Any) -> bool:
    """DeepSeek-V4 writes an entry only once it has several tokens for it."""
    layout = getattr(getattr(kvcache, "full_kv_pool", kvcache), "kv_cache_layout", "nhd")
    return layout == "nhd" and type(kvcache).__name__ != V4_POOL


class KvPool:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._allocator = allocator = _allocator(scheduler)
        self.spec = PoolSpec(
            name=KV,
            pages=allocator.size // allocator.page_size,
            page_size=allocator.page_size,
            slots=scheduler.req_to_token_pool.req_to_token,
            slots_per_page=allocator.page_size,
            has_prefix_cache=not scheduler.tree_cache.disable,
            is_by_token=_is_by_token(scheduler.token_to_kv_pool_allocator.get_kvcache()),
        )
        self.buffers = self._read_buffers()
        # Seals compare only where this is equal.
        self.layout = (ALGORITHM, allocator.page_size, self.buffers and self.buffers.shape)
        # HiCache's copies that kept some pages from the last eviction. None once that is done.
        self._held_by: set[tuple[str, int]] | None = None

    def row(self, seq: Any) -> int | None:
        req = seq.req()
        return None if req is None else req.kv.req_pool_idx

    def free_pages(self) -> torch.Tensor:
        return free_list(self._allocator)

    def set_free_pages(self, pages: torch.Tensor) -> None:
        set_free_list(self._allocator, pages)

    def has_queued_frees(self) -> bool:
        return self._scheduler.token_to_kv_pool_allocator.free_group is not None

    def evict_cache(self) -> None:
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        cache = self._scheduler.tree_cache
        cache.evict(EvictParams(num_tokens=self._allocator.size))
        if self._scheduler.enable_hierarchical_cache:
            cache.evict_host(2**31 - 1)
            self._held_by = None if self._held_by == set() else self._copies() or None

    def can_finish_eviction(self) -> bool:
        """True once the copies that were under way at `evict_cache` have ended."""
        if self._held_by:
            self._held_by &= self._copies()
        return self._held_by == set()

    def _copies(self) -> set[tuple[str, int]]:
        """The same on every rank."""
        kinds = ("queued_backups", "ongoing_write_through", "ongoing_load_back", "ongoing_backup")
        return {
            (kind, copy) for kind in kinds for copy in getattr(self._scheduler.tree_cache, kind)
        }

    def _read_buffers(self) -> PagedBuffers | None:
        kvcache = self._scheduler.token_to_kv_pool_allocator.get_kvcache()
        # A layout that raises is one that the engine cannot transfer either.
        with contextlib.suppress(AssertionError, NotImplementedError):
            found = regions(*kvcache.get_contiguous_buf_infos())
            # A pooled index, or one that is whole on every rank, has pages of its own.
            is_plain = (
                type(kvcache).__name__ == DSA_POOL and getattr(kvcache, "index_kpool", 1) == 1
            )
            if is_plain and kvcache.page_size == self.spec.page_size:
                found += regions(*kvcache.get_state_buf_infos())
            buffers = PagedBuffers(found, self.spec.slots.device)
            return buffers if buffers.page_count > self.spec.pages else None
        return None


def open_ledger(
    scheduler: Any, pool: KvPool, checks: dict[Check, str], sweep_pages: int | None, sink: Sink
) -> PoolLedger:
    """Enters in `checks` those that the pool's layout rules out."""
    after_forward = functools.partial(wait_for_forward, scheduler)
    content = LocalBytes(pool.buffers, pool.spec.page_size, after_forward) if pool.buffers else None
    for check in () if content else (Check.SEALS, Check.HOST_SEALS, Check.SCRUB):
        if checks.get(check) == ACTIVE:
            checks[check] = UNKNOWN_POOL
    sweep = 0
    if content and checks[Check.SEALS] == ACTIVE:
        content.digester.warm_up()
        sweep = sweep_pages or default_sweep_pages(pool.spec.slots.device, pool.spec.page_size)
    scrubs = checks.get(Check.SCRUB) == ACTIVE
    ledger = PoolLedger(pool, content, sink, sweep_pages=sweep, scrubs=scrubs)
    if content and scrubs:
        content.digester.warm_up_zeroing()
    if content and ledger.seals and checks[Check.INPUTS] == ACTIVE:
        ledger.seals.are_inputs_checked = True
        given = (ledger.tracker, ledger.copies, content.digester)
        ledger.unacknowledged = Unacknowledged(*given, time.monotonic)
    return ledger


def wait_for_forward(scheduler: Any) -> None:
    """Order the current stream behind the forward pass. The host does not wait."""
    if scheduler.req_to_token_pool.req_to_token.is_cuda:
        scheduler.device_module.current_stream().wait_stream(scheduler.forward_stream)
