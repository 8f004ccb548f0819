"""The engine's allocators, pools and prefix cache, as the ledger needs them."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import torch

# By exact class: a subclass may keep its pages somewhere else.
_KNOWN_POOLS = {
    *("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool"),
    *("SWAKVPool", "HybridLinearKVPool"),
}
_KNOWN_ALLOCATORS = {
    *("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")
}

_KNOWN_CACHES = {"UnifiedRadixCache", "RadixCache", "ChunkCache", "SWAChunkCache"}
# Reason -> the options under which pages are filled, moved or freed by paths that have no hook.
_UNFOLLOWED = {
    "speculative_decoding": ("speculative_algorithm",),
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
    allocator = page_allocator(scheduler.token_to_kv_pool_allocator)
    if not is_known_pool(scheduler) or type(allocator).__name__ not in _KNOWN_ALLOCATORS:
        return "unknown_pool"
    return None if type(scheduler.tree_cache).__name__ in _KNOWN_CACHES else "unknown_cache"


def page_allocator(allocator: Any) -> Any:
    """The one whose slots are in the requests' rows. A sliding window's has numbers of its own."""
    return getattr(allocator, "full_attn_allocator", allocator)


def usage_probe(scheduler: Any) -> Callable[[], float] | None:
    """For another thread: these allocators only take the length of their free lists."""
    allocator = page_allocator(scheduler.token_to_kv_pool_allocator)
    if type(allocator).__name__ not in _KNOWN_ALLOCATORS:
        return None
    return lambda: max(0, int(allocator.size - allocator.available_size()))


def has_side_state(pool: Any) -> bool:
    """Whether requests also hold state in slots that are not in their rows."""
    return type(pool).__name__ in ("SWAKVPool", "HybridLinearKVPool")


def methods(allocator: Any, tree_cache: Any) -> list[tuple[str, Any, str]]:
    """The ledger's late hooks, each with the object and the method that it wraps."""
    paged = hasattr(allocator, "_release_page_ids")
    allocating = ("alloc", "alloc_extend", "alloc_decode") if paged else ("alloc",)
    caching = "checkpoint" if hasattr(tree_cache, "checkpoint") else "cache_unfinished_req"
    return [
        *(("allocate", allocator, name) for name in allocating),
        ("free", allocator, "_release_page_ids" if paged else "free"),
        ("clear", allocator, "clear"),
        ("cache", tree_cache, caching),  # `checkpoint` is from 0.5.22
    ]


def covers_pool(memory_tag: str | None) -> bool:
    """Whether the memory saver's pause or resume with this tag applies to the KV pool."""
    return memory_tag in (None, "kv_cache")


def is_grouping_frees(allocator: Any) -> bool:
    return allocator.free_group is not None


def really_frees(allocator: Any) -> bool:
    """Within a group the token allocator's `free` only queues, and is called again at its end."""
    return hasattr(allocator, "_release_page_ids") or not is_grouping_frees(allocator)


def free_pages(allocator: Any) -> torch.Tensor:
    staged = getattr(allocator, "staged_pages", None)  # from 0.5.20
    return torch.cat(
        [allocator.free_pages, *([allocator.release_pages] if staged is None else staged)]
    )


def set_free_pages(allocator: Any, pages: torch.Tensor) -> None:
    if event := getattr(allocator, "_staged_guard_event", None):  # 1.0
        event.synchronize()
    allocator.free_pages = pages
    if hasattr(allocator, "staged_pages"):
        allocator.staged_pages, allocator.num_staged_pages = [], 0
    else:
        allocator.release_pages = pages[:0]


def evict_all(tree_cache: Any, tokens: int) -> None:
    """No version can drop one page from its cache, so all that no request has locked goes."""
    from sglang.srt.mem_cache.base_prefix_cache import EvictParams

    tree_cache.evict(EvictParams(num_tokens=tokens))


def wait_for_forward(scheduler: Any) -> None:
    """Order the current stream behind the forward pass. The host does not wait."""
    if scheduler.req_to_token_pool.req_to_token.is_cuda:
        scheduler.device_module.current_stream().wait_stream(scheduler.forward_stream)


def end_request(req: Any, message: str) -> None:
    """The engine ends it as it takes up the result of the step in hand."""
    from sglang.srt.managers.schedule_batch import FINISH_ABORT

    req.to_finish = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR)


def withhold_output(req: Any, message: str) -> None:
    """For a request that has ended: its client gets an error, and nothing that it has not had."""
    from sglang.srt.managers.schedule_batch import FINISH_ABORT

    req.finished_reason = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR)
    # The size of a wrong prefix hit would tell what another tenant has sent.
    req.finished_len, req.cached_tokens = req.send_token_offset, 0
    for extra in ("logprob", "hidden_states", "sampling_mask", "routed_experts", "indexer_topk"):
        if getattr(req, f"return_{extra}", False):
            setattr(req, f"return_{extra}", False)
