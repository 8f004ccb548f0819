"""What NVML says of one GPU."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class GpuHealth:
    """None stands for what this GPU or driver does not report."""

    index: int
    uuid: str | None = None
    name: str | None = None
    # When it was read.
    time: float
    lost: bool = False
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    # Since the driver was loaded.
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    retired_pages: int | None = None
    remapped_rows: int | None = None
    # A bad page or row stays in use until the GPU is reset.
    repair_pending: bool | None = None
    repair_failed: bool | None = None
    # Process id on the host -> its bytes on this GPU.
    processes: dict[int, int | None] = field(default_factory=dict)
    # Xid -> how often it came since the agent started.
    xids: dict[int, int] = field(default_factory=dict)
    # Empty where nothing points at the hardware.
    faults: tuple[str, ...] = ()
