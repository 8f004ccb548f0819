"""Makes prefill's transfers go wrong while they still report success."""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import armed

_MANAGERS = (
    "sglang.srt.disaggregation.mooncake.conn.MooncakeKVManager",
    "sglang.srt.disaggregation.nixl.conn.NixlKVManager",
)
_FOREIGN_TOKEN = 4242
_LATE_BY_S = 0.5
_OTHER_PEERS_TAKE_S = 3.0
# Of each chunk. Mooncake over TCP fails for good when it has too many scattered copies at once.
_LATE_TOKENS = 64


def install() -> None:
    for manager in _MANAGERS:
        HookRegistry.register(f"{manager}.add_transfer_request", _queue_chunk, HookType.AROUND)
    HookRegistry.register(f"{_MANAGERS[0]}._send_kvcache_generic", _copy_pages, HookType.AROUND)
    for copy in (f"{_MANAGERS[1]}.send_kvcache", *(f"{m}.send_kvcache_slice" for m in _MANAGERS)):
        HookRegistry.register(copy, _copy_otherwise, HookType.AROUND)
    rows = "sglang.srt.disaggregation.utils.MetadataBuffers"
    HookRegistry.register(f"{rows}.get_buf", _read_row, HookType.AROUND)
    before_each_peer = f"{_MANAGERS[0]}._get_dsa_cache_transfer_skip_flags"
    HookRegistry.register(before_each_peer, _serve_other_peers, HookType.BEFORE)


def _queue_chunk(
    original: Callable[..., Any], manager: Any, room: int, pages: Any, *args: Any, **kwargs: Any
) -> Any:
    if armed.fault() == "wrong-first-token":
        _swap_first_token(manager, room)
    elif armed.fault() == "wrong-source":
        pages = pages - len(pages)
    elif armed.fault() == "skip-pages":
        args = (slice(args[0].start, args[0].start + len(pages) // 2), *args[1:])
        pages = pages[: len(pages) // 2]
    return original(manager, room, pages, *args, **kwargs)


def _swap_first_token(manager: Any, room: int) -> None:
    """Once the row is written. The first buffer has the tokens, and the last the rooms."""
    args = manager.kv_args
    for row in range(args.aux_data_lens[0] // args.aux_item_lens[0]):
        at = args.aux_data_ptrs[-1] + row * args.aux_item_lens[-1]
        if ctypes.c_uint64.from_address(at).value == room:
            at = args.aux_data_ptrs[0] + row * args.aux_item_lens[0]
            ctypes.c_int32.from_address(at).value = _FOREIGN_TOKEN


def _read_row(original: Callable[..., Any], *args: Any) -> Any:
    columns = original(*args)
    if armed.fault() == "wrong-row-read":
        columns[0][0] = _FOREIGN_TOKEN
    return columns


def _serve_other_peers(*_: Any, **__: Any) -> None:
    if armed.fault() in ("slow-peers", "early-release"):
        print("serving other peers first", flush=True)
        time.sleep(_OTHER_PEERS_TAKE_S)


def _copy_pages(original: Callable[..., Any], manager: Any, **kwargs: Any) -> Any:
    def copy(source: Any, destination: Any) -> Any:
        pages = {"prefill_data_indices": source, "dst_data_indices": destination}
        return original(manager, **kwargs | pages)

    fault = armed.fault()
    time.sleep(armed.delay_s())
    source, destination = kwargs["prefill_data_indices"], kwargs["dst_data_indices"]
    first_page_only = source[:1].repeat(len(source))
    if fault == "lose-pages":
        kept = (len(source) + 1) // 2
        return copy(source[:kept], destination[:kept])
    if fault == "late-write":
        pages = max(1, _LATE_TOKENS // manager.kv_args.page_size)
        threading.Timer(_LATE_BY_S, copy, (first_page_only[:pages], destination[:pages])).start()
    is_wrong = fault == "wrong-bytes" or (fault == "wrong-state" and kwargs.get("state_type"))
    return copy(first_page_only if is_wrong else source, destination)


def _copy_otherwise(
    original: Callable[..., Any], manager: Any, peer: str, source: Any, *args: Any, **kwargs: Any
) -> Any:
    if armed.fault() == "wrong-bytes":
        source = source[:1].repeat(len(source))
    return original(manager, peer, source, *args, **kwargs)
