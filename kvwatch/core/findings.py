"""What hooks and canary report. A finding never holds prompt text, output text or token ids."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from kvwatch.core.control import Mode

MAX_RUNS = 64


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


@dataclass(frozen=True)
class PageMap:
    """Pages count from the start of what was checked: the request, or the part handed over."""

    total: int
    # The first page of each faulty run, and the page after its last.
    runs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, total: int, faulty: Iterable[int]) -> "PageMap":
        """`faulty` is in rising order. Past the limit, the closest runs are joined."""
        runs: list[list[int]] = []
        for page in faulty:
            if runs and runs[-1][1] == page:
                runs[-1][1] += 1
            else:
                runs.append([page, page + 1])
        widest = sorted(range(1, len(runs)), key=lambda at: runs[at - 1][1] - runs[at][0])
        starts = [0, *sorted(widest[: MAX_RUNS - 1])] if runs else []
        ends = [*starts[1:], len(runs)]
        pairs = zip(starts, ends, strict=False)
        return cls(total, tuple((runs[start][0], runs[end - 1][1]) for start, end in pairs))


@dataclass(frozen=True)
class Victim:
    """A request whose KV another has read, or was about to."""

    request_id: str
    tokens: int
    tenant: str | None = None


@dataclass(frozen=True)
class Exposure:
    # Those with the most tokens come first.
    victims: tuple[Victim, ...] = ()
    # Tokens that were read too, and may be those of requests that are not listed.
    unnamed_tokens: int = 0
    # The reader may have read more than was seen, before the finding or after it.
    is_partial: bool = False


class Kind(str, Enum):
    UNWRITTEN_PAGES = "unwritten_pages"
    FOREIGN_PAGE = "foreign_page"
    LATE_WRITE = "late_write"
    REQUEST_MISMATCH = "request_mismatch"
    CACHE_IDENTITY = "cache_identity"
    CANARY_LEAK = "canary_leak"
    CHECKSUM_MISMATCH = "checksum_mismatch"
    DOUBLE_FREE = "double_free"
    UNSAFE_RELEASE = "unsafe_release"
    CANARY_ANOMALY = "canary_anomaly"
    UNSAFE_CONFIG = "unsafe_config"
    BLIND = "blind"
    # A bad handoff that a caller can bring about on a healthy deployment.
    MISPAIRED_REQUEST = "mispaired_request"
    # A leak that a caller can bring about at will, and that therefore disables nothing.
    MEDIA_COLLISION = "media_collision"


# One request's data reached another, or was about to. The order is on the wire, in the stamp.
CROSS_REQUEST = (
    Kind.UNWRITTEN_PAGES,
    Kind.FOREIGN_PAGE,
    Kind.LATE_WRITE,
    Kind.REQUEST_MISMATCH,
    Kind.CACHE_IDENTITY,
    Kind.CANARY_LEAK,
)
# All that the ledger can fail a request for.
FAULTS = (*CROSS_REQUEST, Kind.MEDIA_COLLISION)


@dataclass(frozen=True, kw_only=True)
class Finding:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    kind: Kind
    time: float = field(default_factory=time.time)
    detail: str
    model: str
    node: str
    # The engine's host name and port.
    engine: str | None = None
    role: str | None = None
    rank: int | None = None
    peer: str | None = None
    build: str | None = None
    # The mode that the reporting engine was in.
    mode: Mode | None = None
    request_id: str | None = None
    # Of that request, where the operator has named a header or a field for it.
    tenant: str | None = None
    # Equal for retries of one prompt on one rank. Keyed with a secret that stays in the engine.
    prompt_key: str | None = None
    blocked: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    previous_owner: str | None = None
    # None where nobody could tell: from the canary, from older hooks, or without a ledger.
    exposure: Exposure | None = None
    pages: PageMap | None = None
    # Of the reporting rank, as the agent last read it.
    gpu: GpuHealth | None = None
