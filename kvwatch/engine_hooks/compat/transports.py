"""How each of the engine's transports moves KV: Mooncake, NIXL and MORI."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvwatch.engine_hooks.compat import paging

# Those whose workers send pages through `send_kvcache`, and then the row through `send_aux`.
FOLLOWED = ("mooncake", "nixl", "mori")


@dataclass(frozen=True, kw_only=True)
class Transport:
    """How one rank of a prefill or decode node moves KV."""

    backend: str
    kv_args: Any
    metadata: Any
    page_size: int
    device: str
    known_pool: bool
    pipelined: bool
    # Each rank holds only some of a request's positions or layers.
    split: bool


def kv_manager(scheduler: Any) -> Any:
    queue = scheduler.disagg_prefill_bootstrap_queue
    return (scheduler.disagg_decode_prealloc_queue if queue is None else queue).kv_manager


def read_transport(scheduler: Any) -> Transport:
    manager = kv_manager(scheduler)
    allocator = scheduler.token_to_kv_pool_allocator
    device = scheduler.req_to_token_pool.req_to_token.device
    widths = (manager.pp_size, manager.attn_cp_size, manager.dcp_size)
    return Transport(
        backend=scheduler.transfer_backend.value,
        kv_args=manager.kv_args,
        metadata=scheduler.disagg_metadata_buffers,
        page_size=int(allocator.page_size),
        device=str(device),
        known_pool=paging.is_known_pool(scheduler),
        pipelined=manager.pp_size > 1,
        split=max(*widths, getattr(manager, "kv_shard_size", 1)) > 1,  # sharding is from 0.5.23
    )


def offers_device_pages(keywords: dict[str, Any]) -> bool:
    """From 0.5.22, `send_metadata` can offer pages in host memory instead."""
    return bool(getattr(keywords.get("destination"), "name", "DEVICE") == "DEVICE")


def methods(scheduler: Any) -> list[tuple[str, Any, str]]:
    """The late hooks of this rank's role, each with the object and the method that it wraps."""
    from sglang.srt.disaggregation.utils import KVClassType, get_kv_class

    if scheduler.transfer_backend.value not in FOLLOWED:
        return []
    if scheduler.disaggregation_mode.value == "decode":
        receiver = get_kv_class(scheduler.transfer_backend, KVClassType.RECEIVER)
        return [("offer", receiver, "send_metadata")]
    manager = kv_manager(scheduler)
    return [("send_pages", manager, "send_kvcache"), ("send_row", manager, "send_aux")]


@functools.cache
def _parameters(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _by_name(method: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    return dict(zip(_parameters(method), args, strict=False), **kwargs)


def _peer(call: dict[str, Any]) -> str:
    if "peer_info" in call:  # MORI
        return str(call["peer_info"].engine_key)
    if "req" in call:  # Mooncake's `send_aux`
        return str(call["req"].mooncake_session_id)
    return str(call.get("mooncake_session_id") or call["peer_name"])


def pages_sent(manager: Any, *args: Any, **kwargs: Any) -> tuple[str, Any, Any]:
    """From `send_kvcache`'s arguments: the peer, the source pages and the destination pages."""
    call = _by_name(type(manager).send_kvcache, args, kwargs)
    return _peer(call), call["prefill_kv_indices"], call["dst_kv_indices"]


def row_sent(manager: Any, *args: Any, **kwargs: Any) -> tuple[str, int, int]:
    """From `send_aux`'s arguments: the peer, the source row and the destination row."""
    call = _by_name(type(manager).send_aux, args, kwargs)
    destination = call["req"].dst_aux_index if "req" in call else call["dst_aux_index"]
    return _peer(call), call["prefill_aux_index"], destination


def sends_whole_pages(manager: Any, peer: str) -> bool:
    """Whether the worker copies pages to this peer as they are, and not in slices."""
    known = manager.decode_kv_args_table[peer]
    width = getattr(known, "dst_attn_tp_size", None) or known.decode_tp_size
    # NIXL sends to a pool that is partly in host memory by a path of its own.
    apart = getattr(known, "requires_dcp_relayout", False) or getattr(known, "kv_xfer_segments", 0)
    # Of several ranks that feed one peer, a hybrid MLA model's first alone sends the pages.
    apart = apart or (manager.is_hybrid_mla_backend and manager.attn_tp_size > width)
    return bool((manager.is_mla_backend or manager.attn_tp_size == width) and not apart)


def has_kv_buffers(manager: Any) -> bool:
    """A model without a full-attention layer has none, and its worker sends only state."""
    return bool(manager.kv_args.kv_data_ptrs)


def destination_row(manager: Any, room: int, peer: str) -> int | None:
    """None once an abort has cleared the room. A worker that has begun a chunk still goes on."""
    info = manager.transfer_infos.get(room, {}).get(peer)
    return None if info is None else int(info.dst_aux_index)


def is_acknowledged(receiver: Any) -> bool:
    """Whether every prefill rank has answered this receiver's abort, and so stopped writing."""
    acks = len(receiver.bootstrap_infos or ())
    return bool(receiver.kv_mgr.is_abort_release_safe(receiver.bootstrap_room, acks))
