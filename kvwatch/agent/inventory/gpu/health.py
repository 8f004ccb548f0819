"""Keeps the last reading of each GPU, and judges whether it points at the hardware."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence

from kvwatch.core.findings import Finding
from kvwatch.core.gpus import GpuHealth
from kvwatch.core.reports import EngineFacts

FAULTS = ("lost", "uncorrected_ecc", "repair_pending", "repair_failed", "xid")
# An application's own errors, which NVIDIA's Kubernetes device plugin passes over too.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
XID_FAULT_S = 3600.0


def gpu_of(gpus: Iterable[GpuHealth], facts: EngineFacts) -> GpuHealth | None:
    """By UUID where the rank knows it: a process has another id outside its container."""
    own = (g for g in gpus if (g.uuid == facts.gpu if facts.gpu else facts.pid in g.processes))
    return next(own, None)


class Gpus:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        # Why the readings may be old. None also on a machine without NVML.
        self.problem: str | None = None
        self._clock = clock
        # Replaced whole, so readers need no lock.
        self._latest: dict[int, GpuHealth] = {}
        # Both by UUID.
        self._xids = collections.defaultdict[str | None, collections.Counter[int]](
            collections.Counter
        )
        self._xid_times: dict[str | None, float] = {}

    def all(self) -> list[GpuHealth]:
        return list(self._latest.values())

    def note(self, readings: Sequence[GpuHealth], xids: Iterable[tuple[int, int]]) -> None:
        now, latest = self._clock(), {gpu.index: gpu for gpu in readings}
        present = {gpu.uuid for gpu in readings}
        for old in self.all():
            # A lost GPU tells no name, or is not counted at all, which moves the others up.
            if old.uuid and old.uuid not in present:
                is_taken = old.index in latest and latest[old.index].uuid
                index = max(latest) + 1 if is_taken else old.index
                latest[index] = dataclasses.replace(old, index=index, time=time.time(), lost=True)
        for index, xid in xids:
            self._xids[latest[index].uuid][xid] += 1
            if xid not in APPLICATION_XIDS:
                self._xid_times[latest[index].uuid] = now
        self._latest = {index: self._judged(latest[index], now) for index in sorted(latest)}
        self.problem = None

    def attach(self, finding: Finding, ranks: Iterable[EngineFacts]) -> Finding:
        """It reads only memory, so no GPU can hold a finding up."""
        for facts in ranks:
            if (facts.engine, facts.rank) == (finding.engine, finding.rank):
                return dataclasses.replace(finding, gpu=gpu_of(self.all(), facts))
        return finding

    def _judged(self, gpu: GpuHealth, now: float) -> GpuHealth:
        had_xid = now - self._xid_times.get(gpu.uuid, float("-inf")) < XID_FAULT_S
        signs = (gpu.lost, gpu.ecc_uncorrected, gpu.repair_pending, gpu.repair_failed, had_xid)
        faults = tuple(fault for fault, shows in zip(FAULTS, signs, strict=True) if shows)
        return dataclasses.replace(gpu, xids=dict(self._xids[gpu.uuid]), faults=faults)
