"""Which fault is wanted. The file is read each time, so one engine can show several."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import torch


def setting() -> Any:
    return json.loads(Path(os.environ["KVWATCH_LAB_FAULT_FILE"]).read_text())


def delay_s() -> float:
    wanted = setting()
    return float(wanted["delay_s"] * (wanted["role"] in (None, os.environ["KVWATCH_LAB_NAME"])))


def fresh_victims(batch: Any) -> list[Any]:
    """Each is struck once."""
    prefix = setting()["victims"]
    return [r for r in batch.reqs if r.rid.startswith(prefix) and not hasattr(r, "_lab_struck")]


def free_and_hand_out_next(req: Any, allocator: Any, slots: Any) -> None:
    """As on a busy node, where a free page does not lie unused for long."""
    req._lab_struck = True
    allocator.free(slots)
    allocator.merge_and_sort_free()
    pages, listed = (slots // allocator.page_size).unique(), allocator.free_pages.sort().values
    order = torch.isin(listed, pages).int().argsort(descending=True, stable=True)
    allocator.free_pages = with_its_count_mended(listed[order], len(pages))


def with_its_count_mended(free_list: Any, surplus: int) -> Any:
    """Unless the hooks mend it, the engine ends itself on it once it is idle."""
    return free_list if importlib.util.find_spec("kvwatch") else free_list[:-surplus]


def fault() -> str | None:
    """The fault for this role and rank."""
    wanted = setting()
    if wanted["fault"] is None:
        return None
    from sglang.srt.runtime_context import get_disagg

    role = get_disagg().disaggregation_mode.replace("null", "unified")
    here = wanted["role"] in (None, role) and wanted["rank"] in (None, torch.distributed.get_rank())
    return str(wanted["fault"]) if here else None
