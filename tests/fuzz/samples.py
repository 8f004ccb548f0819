"""Valid records with every field filled in, for the targets to spoil."""

import dataclasses

from kvwatch.core.control import Control, Latch, Mode
from kvwatch.core.findings import GpuHealth, PageMap
from kvwatch.core.reports import Counters
from tests.unit.preflight.engines import report
from tests.unit.samples import MODEL, finding

NOW = 1_800_000_000.0
FINDING = finding(
    id="f" * 32,
    time=NOW,
    engine="decode:1",
    role="decode",
    rank=0,
    mode=Mode.ENFORCE,
    request_id="r",
    counts={"pages": 2},
    pages=PageMap(9, ((1, 3),)),
    gpu=GpuHealth(index=0, time=NOW, processes={7: 1}, xids={48: 1}, faults=("xid",)),
)
_COUNTERS = Counters(
    totals={"stamped_handoffs": 7, "lost_events": 0},
    handoffs={"verified": 7},
    checks={"ownership": {"verified": 7}},
    hook_errors={"gate": 0},
    hook_s={"gate": 0.1},
)
REPORTS = {
    role: dataclasses.replace(
        report(role, counters=_COUNTERS), hooks={"gate": True}, gauges={"kv_pool_used_tokens": 1}
    )
    for role in ("prefill", "decode", "unified")
}
_LATCH = Latch(
    deployment="default", scope="model", since=NOW, by="me", reason="why", finding_id="f", serial=1
)
CONTROL = Control(Mode.BLOCK, {MODEL: _LATCH})
_SLOT = {"due": NOW, "concluded": NOW, "setbacks": 0, "price_s": 1.0}
TIMETABLE = {
    "lanes": {"a": {"first_seen": NOW, "urgent": False, "slots": {"long": _SLOT, "short": _SLOT}}},
    "paid": {"long": NOW, "short": NOW},
}
