"""Makes prefill's transfers go wrong while they still report success.

The fault is named in the file `KVWATCH_LAB_FAULT_FILE`, read at each send, so one engine can
show several faults and healthy traffic.
"""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_MANAGER = "sglang.srt.disaggregation.mooncake.conn.MooncakeKVManager"


def install() -> None:
    HookRegistry.register(f"{_MANAGER}.add_transfer_request", _queue_chunk, HookType.AROUND)
    HookRegistry.register(f"{_MANAGER}._send_kvcache_generic", _copy_pages, HookType.AROUND)


def _setting() -> Any:
    return json.loads(Path(os.environ["KVWATCH_LAB_FAULT_FILE"]).read_text())


def _active(manager: Any) -> str | None:
    setting = _setting()
    return setting["fault"] if setting["rank"] in (None, manager.attn_tp_rank) else None


def _queue_chunk(
    original: Callable[..., Any], manager: Any, room: int, pages: Any, *args: Any, **kwargs: Any
) -> Any:
    if _active(manager) == "skip-pages":
        args = (slice(args[0].start, args[0].start + len(pages) // 2), *args[1:])
        pages = pages[: len(pages) // 2]
    return original(manager, room, pages, *args, **kwargs)


def _copy_pages(original: Callable[..., Any], manager: Any, **kwargs: Any) -> Any:
    fault = _active(manager)
    time.sleep(_setting()["delay_s"])
    source, destination = kwargs["prefill_data_indices"], kwargs["dst_data_indices"]
    if fault == "lose-pages":
        kept = (len(source) + 1) // 2
        source, destination = source[:kept], destination[:kept]
    elif fault == "wrong-bytes":
        source = source[:1].repeat(len(source))
    return original(
        manager, **{**kwargs, "prefill_data_indices": source, "dst_data_indices": destination}
    )
