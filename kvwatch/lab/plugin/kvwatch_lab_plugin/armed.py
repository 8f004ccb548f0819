"""Which fault is wanted. The file is read each time, so one engine can show several."""

import json
import os
from pathlib import Path
from typing import Any


def setting() -> Any:
    return json.loads(Path(os.environ["KVWATCH_LAB_FAULT_FILE"]).read_text())


def delay_s() -> float:
    wanted = setting()
    return float(wanted["delay_s"] * (wanted["role"] in (None, os.environ["KVWATCH_LAB_NAME"])))


def victims(reqs: list[Any]) -> list[Any]:
    prefix = setting()["victims"]
    return [req for req in reqs if req.rid.startswith(prefix)]


def fault() -> str | None:
    """The fault for this role and rank."""
    wanted = setting()
    if wanted["fault"] is None:
        return None
    import torch.distributed
    from sglang.srt.runtime_context import get_disagg

    role = get_disagg().disaggregation_mode.replace("null", "unified")
    here = wanted["role"] in (None, role) and wanted["rank"] in (None, torch.distributed.get_rank())
    return str(wanted["fault"]) if here else None
