"""The engine's allocators, pools and prefix cache, as the ledger needs them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from kvwatch.core.reports import ACTIVE, Check
from kvwatch.detectors.device.buffers import PagedBuffers, regions
from kvwatch.detectors.device.digest import LocalBytes
from kvwatch.detectors.interface import PoolSpec, Tier
from kvwatch.detectors.ledger.pool_ledger import PoolLedger
from kvwatch.detectors.ledger.seals import SWEEP_PAGES
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import OFF, Settings

KV = "kv"
# By exact class: a subclass may keep its pages somewhere else.
_KNOWN_POOLS = {
    *("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool"),
    *("SWAKVPool", "HybridLinearKVPool"),
}
_KNOWN_ALLOCATORS = {
    *("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")
}

_KNOWN_CACHES = {"UnifiedRadixCache", "RadixCache", "ChunkCache", "SWAChunkCache"}
# These write to the target's pool only beyond a request's committed tokens. A plugin's may not.
_KNOWN_SPECULATION = {
    *("EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP", "STANDALONE", "NGRAM"),
    *("DFLASH", "DFLY", "DSPARK", "UNO"),
}
# Reason -> the options under which pages are filled, moved or freed by paths that have no hook.
_UNFOLLOWED = {
    "hicache": (
        *("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv"),
        "enable_unified_cache_external_linker",
    ),
    "offload": ("disaggregation_decode_enable_offload_kvcache",),
    "unsupported_parallelism": (
        *("enable_kv_cache_sharding", "enable_dsa_cache_layer_split", "enable_pdmux"),
    ),
    "unsupported_model": ("dllm_algorithm", "enable_mis", "prefill_only_disable_kv_cache"),
}


def is_known_pool(scheduler: Any) -> bool:
    allocator = scheduler.token_to_kv_pool_allocator
    return (
        type(allocator.get_kvcache()).__name__ in _KNOWN_POOLS
        and type(allocator).__name__ in _KNOWN_ALLOCATORS
        and scheduler.req_to_token_pool.req_to_token.device.type in ("cpu", "cuda")
        and not scheduler.enable_hisparse
    )


def obstacle(scheduler: Any, options: dict[str, Any]) -> str | None:
    """Why the ledger cannot follow this engine's pages."""
    if (name := options.get("speculative_algorithm")) and name.upper() not in _KNOWN_SPECULATION:
        return "speculative_decoding"
    if reason := next(
        (r for r, names in _UNFOLLOWED.items() if any(map(options.get, names))), None
    ):
        return reason
    if options.get("disaggregation_decode_host_receive_threshold", 1) < 1:
        return "offload"
    if any((options.get(name) or 1) > 1 for name in ("pp_size", "attn_cp_size", "dcp_size")):
        return "unsupported_parallelism"
    if scheduler.model_config.is_encoder_decoder or not scheduler.is_generation:
        return "unsupported_model"
    allocator = _allocator(scheduler)
    if not is_known_pool(scheduler) or type(allocator).__name__ not in _KNOWN_ALLOCATORS:
        return "unknown_pool"
    return None if type(scheduler.tree_cache).__name__ in _KNOWN_CACHES else "unknown_cache"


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
    allocator = _allocator(scheduler)
    return [(allocator, "_release_page_ids" if _is_paged(allocator) else "free")]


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


class KvPool:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._allocator = allocator = _allocator(scheduler)
        self.spec = PoolSpec(
            name=KV,
            tier=Tier.DEVICE,
            pages=allocator.size // allocator.page_size,
            page_size=allocator.page_size,
            slots=scheduler.req_to_token_pool.req_to_token,
            slots_per_page=allocator.page_size,
            has_prefix_cache=not scheduler.tree_cache.disable,
        )

    def row(self, seq: Any) -> int | None:
        req = seq.req()
        return None if req is None else req.kv.req_pool_idx

    def free_pages(self) -> torch.Tensor:
        allocator = self._allocator
        staged = getattr(allocator, "staged_pages", None)  # from 0.5.20
        rest = [allocator.release_pages] if staged is None else staged
        return torch.cat([allocator.free_pages, *rest])

    def set_free_pages(self, pages: torch.Tensor) -> None:
        allocator = self._allocator
        if event := getattr(allocator, "_staged_guard_event", None):  # 1.0
            event.synchronize()
        allocator.free_pages = pages
        if hasattr(allocator, "staged_pages"):
            allocator.staged_pages, allocator.num_staged_pages = [], 0
        else:
            allocator.release_pages = pages[:0]

    def has_queued_frees(self) -> bool:
        return self._scheduler.token_to_kv_pool_allocator.free_group is not None

    def evict_cache(self) -> None:
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        self._scheduler.tree_cache.evict(EvictParams(num_tokens=self._allocator.size))


def open_pool(
    scheduler: Any, settings: Settings, reporter: Reporter
) -> tuple[PoolLedger, dict[Check, str]]:
    """Returns its ledger, with the coverage of the checks that come with that."""
    pool, kvcache = KvPool(scheduler), scheduler.token_to_kv_pool_allocator.get_kvcache()
    device, content = pool.spec.slots.device, None
    # A layout that raises is one that the engine cannot transfer either.
    with contextlib.suppress(AssertionError, NotImplementedError):
        kv = PagedBuffers(regions(*kvcache.get_contiguous_buf_infos()), device)
        if kv.page_count > pool.spec.pages:
            content = LocalBytes(kv, lambda: wait_for_forward(scheduler))
    has_seals, readable = settings.checksum != OFF, ACTIVE if content else "unknown_pool"
    coverage = {Check.SEALS: readable if has_seals else "checksum_off"}
    if content and has_seals:
        content.digester.warm_up()
    if settings.scrub:
        coverage[Check.SCRUB] = readable
    # Their requests also hold state in slots that are not in their rows.
    if type(kvcache).__name__ in ("SWAKVPool", "HybridLinearKVPool"):
        coverage[Check.STATE_OWNERSHIP] = "handoff_only"
    sweep = (settings.sweep_pages or SWEEP_PAGES[device.type]) if has_seals else 0
    return PoolLedger(pool, content, reporter, sweep_pages=sweep, scrubs=settings.scrub), coverage


def wait_for_forward(scheduler: Any) -> None:
    """Order the current stream behind the forward pass. The host does not wait."""
    if scheduler.req_to_token_pool.req_to_token.is_cuda:
        scheduler.device_module.current_stream().wait_stream(scheduler.forward_stream)
