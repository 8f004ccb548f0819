"""How each of the engine's transports moves KV: Mooncake, NIXL and MORI."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kvwatch.core.stamp import Unhashed
from kvwatch.detectors.device.buffers import PagedBuffers, Region, regions
from kvwatch.detectors.device.streams import Stream
from kvwatch.detectors.handoff.buffers import HandoffBuffers, State
from kvwatch.detectors.handoff.parts import Share

# SGLang's KVPoll values.
FAILED, TRANSFERRING, SUCCESS = 0, 3, 4
# State whose transfer indices are plain page ids. Other kinds encode ranges or pairs in them.
_PAGED_STATE = {
    *("mamba", "swa", "dsa", "minimax_index_k", "block_scale", "block_scale_swa"),
    *("swa_ring", "c128_state"),
}
_DRAFT_STATE = {"draft_ring", "corrector_ring", "request_row"}


def _first_queue(scheduler: Any) -> Any:
    queue = scheduler.disagg_prefill_bootstrap_queue
    return scheduler.disagg_decode_prealloc_queue if queue is None else queue


def kv_manager(scheduler: Any) -> Any:
    return _first_queue(scheduler).kv_manager


def draft_pool(scheduler: Any) -> Any:
    return _first_queue(scheduler).draft_token_to_kv_pool


def heads_of(kvcache: Any, manager: Any) -> int | None:
    """How many a token has in each buffer. None unless a page is one token after another."""
    if manager.is_mla_backend or manager.is_hybrid_mla_backend:
        return 1
    pool = getattr(kvcache, "full_kv_pool", kvcache)
    is_by_token = getattr(pool, "kv_cache_layout", "nhd") == "nhd"
    is_plain = is_by_token and not getattr(manager.kv_args, "main_kv_page_row", False)
    return getattr(pool, "head_num", None) if is_plain else None


def handoff_buffers(
    kv_args: Any,
    device: torch.device,
    stream: Stream,
    *,
    without: Any = None,
    heads: int | None = None,
    on_host: bool = False,
) -> HandoffBuffers:
    """From the `KVArgs` that the engine gave its transport, less a draft's pool."""

    def own(kind: str, number: int | None, getter: str) -> list[Region]:
        """The draft's buffers follow the target's. In a pool that both share, they are the same."""

        def column(name: str) -> list[int]:
            values = getattr(kv_args, name)
            return list(values if number is None else values[number])

        drafts = list(getattr(without, getter)()[0]) if hasattr(without, getter) else []
        addresses = column(f"{kind}_data_ptrs")
        count = len(addresses) - len(drafts)
        names = (f"{'host_' * on_host}{kind}_{n}" for n in ("data_ptrs", "data_lens", "item_lens"))
        has_draft = count > 0 and addresses[count:] == drafts
        return regions(*map(column, names))[: count if has_draft else None]

    kv = own("kv", None, "get_contiguous_buf_infos")
    kinds = [kind.value for kind in getattr(kv_args, "state_types", ())]
    states = [
        State(kind, number, PagedBuffers(own("state", number, "get_state_buf_infos"), device))
        for number, kind in enumerate(kinds)
        if kind in _PAGED_STATE
    ]
    return HandoffBuffers(
        PagedBuffers(kv, device),
        list(getattr(kv_args, "kv_layer_ids", None) or ())[: len(kv)],
        kv_args.page_size,
        states,
        stream,
        has_unknown_state=bool(set(kinds) - _PAGED_STATE - _DRAFT_STATE),
        heads=heads,
    )


def offers_device_pages(keywords: dict[str, Any]) -> bool:
    """From 0.5.22, `send_metadata` can offer pages in host memory instead."""
    return bool(getattr(keywords.get("destination"), "name", "DEVICE") == "DEVICE")


def of_manager(method: str) -> Callable[[Any], list[tuple[Any, str]]]:
    return lambda scheduler: [(kv_manager(scheduler), method)]


def managers(scheduler: Any) -> list[Any]:
    """MORI's ranks are not known to share a handoff out as the others' do."""
    return [] if scheduler.transfer_backend.value == "mori" else [kv_manager(scheduler)]


def host_receivers(scheduler: Any) -> list[Any]:
    queue = scheduler.disagg_decode_prealloc_queue
    return [queue] if queue.kv_manager.kv_args.host_kv_data_ptrs else []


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


def _width(known: Any) -> int:
    return int(getattr(known, "dst_attn_tp_size", None) or known.decode_tp_size)


def why_apart(manager: Any, peer: str) -> Unhashed | None:
    """None if this rank alone gives the peer all its pages, and copies them as they are."""
    known = manager.decode_kv_args_table[peer]
    width, is_split = _width(known), max(manager.pp_size, manager.attn_cp_size) > 1
    # NIXL sends to a pool that is partly in host memory by a path of its own.
    apart = getattr(known, "requires_dcp_relayout", False) or getattr(known, "kv_xfer_segments", 0)
    # Of several ranks that feed one peer, a hybrid MLA model's first alone sends the pages.
    apart = apart or is_split or (manager.is_hybrid_mla_backend and manager.attn_tp_size > width)
    if apart or not (manager.is_mla_backend or manager.attn_tp_size == width):
        return Unhashed.UNSUPPORTED_PARALLELISM
    # A model without a full-attention layer sends only state.
    return None if manager.kv_args.kv_data_ptrs else Unhashed.NO_KV_BUFFERS


def shares(manager: Any, room: int) -> dict[tuple[str, int], Share]:
    """Of each peer that is sent its pages apart, by the address that hears of their end."""
    return {
        (info.endpoint, info.dst_port): _share(manager, manager.decode_kv_args_table[peer])
        for peer, info in list(manager.transfer_infos.get(room, {}).items())
        if not info.is_dummy and why_apart(manager, peer) is Unhashed.UNSUPPORTED_PARALLELISM
    }


def _share(manager: Any, known: Any) -> Share:
    from sglang.srt.disaggregation.common.staging_buffer import compute_head_slice_params

    own, width, args = manager.attn_tp_size, _width(known), manager.kv_args
    is_latent = manager.is_mla_backend or manager.is_hybrid_mla_backend
    # Every rank has a latent cache whole, and a slice of any other state.
    has_whole_state = manager.is_mla_backend and not manager.is_hybrid_mla_backend
    share = Share(
        stage=manager.pp_rank,
        turn=manager.attn_cp_rank,
        has_kv=not (is_latent and own > width and args.engine_rank % own % (own // width)),
        has_state=has_whole_state or own == manager.state_tp_size == width,
    )
    if known.requires_dcp_relayout:
        cut = {"every": known.dst_dcp_size, "offset": known.dst_dcp_rank}
        return dataclasses.replace(share, heads=(0, 0, 1), has_state=False, **cut)
    if is_latent or own == width:
        return share
    rank = known.dst_tp_rank if hasattr(known, "dst_tp_rank") else known.decode_tp_rank
    total = getattr(args, "total_kv_head_num", 0) or args.kv_head_num * own
    ours, count, theirs, _ = compute_head_slice_params(own, width, args.engine_rank, rank, total)
    return dataclasses.replace(share, heads=(ours, theirs, count))


def destination_row(manager: Any, room: int, peer: str) -> int | None:
    """None once an abort has cleared the room. A worker that has begun a chunk still goes on."""
    info = manager.transfer_infos.get(room, {}).get(peer)
    return None if info is None else int(info.dst_aux_index)


def has_ended(sender: Any) -> bool:
    """Whether the transport knows that this handoff is over, one way or the other."""
    manager, room = sender.kv_mgr, sender.bootstrap_room
    return manager.request_status.get(room) in (None, FAILED, SUCCESS)


def senders(receiver: Any) -> int:
    """How many prefill ranks each say that they are done."""
    counts = getattr(receiver.kv_mgr, "required_prefill_response_num_table", {})
    return int(counts.get(receiver.bootstrap_room, 1))


def is_acknowledged(receiver: Any) -> bool:
    """Whether every prefill rank has answered this receiver's abort, and so stopped writing."""
    acks = len(receiver.bootstrap_infos or ())
    return bool(receiver.kv_mgr.is_abort_release_safe(receiver.bootstrap_room, acks))
