"""How each of the engine's transports moves KV: Mooncake, NIXL and MORI."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kvwatch.core.stamp import Unhashed
from kvwatch.detectors.device.buffers import PagedBuffers, Region, regions
from kvwatch.detectors.device.streams import Stream
from kvwatch.detectors.handoff.buffers import HandoffBuffers
from kvwatch.engine_hooks.runtime.coverage import Transport
from kvwatch.engine_hooks.sglang import memory

# Those whose workers send pages through `send_kvcache`, and then the row through `send_aux`.
FOLLOWED = ("mooncake", "nixl", "mori")

# State whose transfer indices are plain page ids. Other kinds encode ranges or ring rows in them.
_PAGED_STATE = {"mamba", "swa", "dsa", "minimax_index_k", "block_scale", "block_scale_swa"}


def _first_queue(scheduler: Any) -> Any:
    queue = scheduler.disagg_prefill_bootstrap_queue
    return scheduler.disagg_decode_prealloc_queue if queue is None else queue


def kv_manager(scheduler: Any) -> Any:
    return _first_queue(scheduler).kv_manager


def draft_pool(scheduler: Any) -> Any:
    return _first_queue(scheduler).draft_token_to_kv_pool


def read_transport(scheduler: Any) -> Transport:
    manager = kv_manager(scheduler)
    widths = (manager.pp_size, manager.attn_cp_size, manager.dcp_size)
    return Transport(
        is_followed=scheduler.transfer_backend.value in FOLLOWED,
        known_pool=memory.is_known_pool(scheduler),
        pipelined=manager.pp_size > 1,
        split=max(*widths, getattr(manager, "kv_shard_size", 1)) > 1,  # sharding is from 0.5.23
    )


def handoff_buffers(
    kv_args: Any, device: torch.device, stream: Stream, without: Any = None
) -> HandoffBuffers:
    """From the `KVArgs` that the engine gave its transport, less a draft's pool."""

    def own(*columns: list[int], getter: str) -> list[Region]:
        """The draft's buffers follow the target's. In a pool that both share, they are the same."""
        drafts = list(getattr(without, getter)()[0]) if hasattr(without, getter) else []
        count = len(columns[0]) - len(drafts)
        return regions(*columns)[: count if count > 0 and columns[0][count:] == drafts else None]

    pages = (kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens)
    kv = own(*pages, getter="get_contiguous_buf_infos")
    layers = list(getattr(kv_args, "kv_layer_ids", None) or ())[: len(kv)]
    kinds, states = [kind.value for kind in getattr(kv_args, "state_types", ())], []
    if kinds and set(kinds) <= _PAGED_STATE:
        columns = (kv_args.state_data_ptrs, kv_args.state_data_lens, kv_args.state_item_lens)
        states = [
            PagedBuffers(own(*state, getter="get_state_buf_infos"), device)
            for state in zip(*columns, strict=True)
        ]
    return HandoffBuffers(
        PagedBuffers(kv, device), layers, kv_args.page_size, kinds, states, stream
    )


def offers_device_pages(keywords: dict[str, Any]) -> bool:
    """From 0.5.22, `send_metadata` can offer pages in host memory instead."""
    return bool(getattr(keywords.get("destination"), "name", "DEVICE") == "DEVICE")


def of_manager(method: str) -> Callable[[Any], list[tuple[Any, str]]]:
    return lambda scheduler: [(kv_manager(scheduler), method)]


def offering(scheduler: Any) -> list[tuple[Any, str]]:
    from sglang.srt.disaggregation.utils import KVClassType, get_kv_class

    return [(get_kv_class(scheduler.transfer_backend, KVClassType.RECEIVER), "send_metadata")]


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


def why_apart(manager: Any, peer: str) -> Unhashed | None:
    """None if the worker copies pages to this peer as they are, and not in slices."""
    known = manager.decode_kv_args_table[peer]
    width = getattr(known, "dst_attn_tp_size", None) or known.decode_tp_size
    # NIXL sends to a pool that is partly in host memory by a path of its own.
    apart = getattr(known, "requires_dcp_relayout", False) or getattr(known, "kv_xfer_segments", 0)
    # Of several ranks that feed one peer, a hybrid MLA model's first alone sends the pages.
    apart = apart or (manager.is_hybrid_mla_backend and manager.attn_tp_size > width)
    if apart or not (manager.is_mla_backend or manager.attn_tp_size == width):
        return Unhashed.UNSUPPORTED_PARALLELISM
    # A model without a full-attention layer sends only state.
    return None if manager.kv_args.kv_data_ptrs else Unhashed.NO_KV_BUFFERS


def destination_row(manager: Any, room: int, peer: str) -> int | None:
    """None once an abort has cleared the room. A worker that has begun a chunk still goes on."""
    info = manager.transfer_infos.get(room, {}).get(peer)
    return None if info is None else int(info.dst_aux_index)


def is_acknowledged(receiver: Any) -> bool:
    """Whether every prefill rank has answered this receiver's abort, and so stopped writing."""
    acks = len(receiver.bootstrap_infos or ())
    return bool(receiver.kv_mgr.is_abort_release_safe(receiver.bootstrap_room, acks))
