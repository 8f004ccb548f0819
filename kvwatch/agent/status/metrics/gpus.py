"""Prometheus metrics of the GPUs."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from kvwatch.agent.inventory.gpu.health import FAULTS, gpu_of
from kvwatch.agent.status.metrics.families import RANK, Rows, counter, gauge, of_rank
from kvwatch.agent.status.snapshot import Snapshot
from kvwatch.core.findings import GpuHealth
from kvwatch.core.reports import EngineReport

_GPU = ("gpu", "uuid")
_GAUGES = {
    "memory_used_bytes": "GPU memory in use.",
    "memory_total_bytes": "GPU memory in all.",
    "retired_pages": "Memory pages retired after ECC errors, on older GPUs.",
    "remapped_rows": "Memory rows remapped after ECC errors, on newer GPUs.",
}


def _labels(gpu: GpuHealth, *more: str) -> list[str]:
    return [str(gpu.index), gpu.uuid or "", *more]


def collect(now: Snapshot, reports: list[EngineReport]) -> Iterator[Metric]:
    gpus = now.gpus
    rows: Rows = [((), now.gpu_problem is None)] if gpus or now.gpu_problem else []
    yield gauge("nvml_up", "0 while NVML fails or hangs. Absent on a machine without it.", (), rows)
    for name, text in _GAUGES.items():
        rows = [(_labels(gpu), v) for gpu in gpus if (v := getattr(gpu, name)) is not None]
        yield gauge(f"gpu_{name}", text, _GPU, rows)
    rows = ((_labels(gpu, gpu.name or ""), 1) for gpu in gpus)
    yield gauge("gpu_info", "1 for each GPU, with its product name.", [*_GPU, "name"], rows)
    rows = ((_labels(gpu, name), name in gpu.faults) for gpu in gpus for name in FAULTS)
    yield gauge("gpu_fault", f"1 while it shows: {', '.join(FAULTS)}.", [*_GPU, "fault"], rows)
    text = "ECC errors since the driver was loaded: corrected or uncorrected."
    counts = (
        (g, kind, getattr(g, f"ecc_{kind}")) for g in gpus for kind in ("corrected", "uncorrected")
    )
    rows = ((_labels(gpu, kind), count) for gpu, kind, count in counts if count is not None)
    yield counter("gpu_ecc_errors", text, [*_GPU, "type"], rows)
    rows = ((_labels(gpu, str(xid)), count) for gpu in gpus for xid, count in gpu.xids.items())
    yield counter("gpu_xid_events", "Xid events since the agent started.", [*_GPU, "xid"], rows)

    placed = [
        (_labels(gpu, *of_rank(report.facts)), gpu.processes.get(report.facts.pid or 0))
        for report in reports
        if (gpu := gpu_of(gpus, report.facts))
    ]
    text = "1 for each rank and the GPU that it runs on."
    yield gauge("gpu_engine_info", text, [*_GPU, *RANK], ((names, 1) for names, _ in placed))
    text = "GPU memory of the rank's process. NVML names it only outside a PID namespace."
    rows = ((names, used) for names, used in placed if used is not None)
    yield gauge("gpu_engine_memory_bytes", text, [*_GPU, *RANK], rows)
