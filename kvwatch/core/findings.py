"""What hooks and canary report. A finding never holds prompt text, output text or token ids."""

import time
import uuid
from dataclasses import dataclass, field
from enum import Enum

from kvwatch.core.gpus import GpuHealth
from kvwatch.core.modes import Mode
from kvwatch.core.page_maps import PageMap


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


# One request's data reached another, or was about to. The order is on the wire, in the stamp.
CROSS_REQUEST = (
    Kind.UNWRITTEN_PAGES,
    Kind.FOREIGN_PAGE,
    Kind.LATE_WRITE,
    Kind.REQUEST_MISMATCH,
    Kind.CACHE_IDENTITY,
    Kind.CANARY_LEAK,
)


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
    # Equal for retries of one prompt on one rank. Keyed with a secret that stays in the engine.
    prompt_key: str | None = None
    blocked: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    previous_owner: str | None = None
    pages: PageMap | None = None
    # Of the reporting rank, as the agent last read it.
    gpu: GpuHealth | None = None
