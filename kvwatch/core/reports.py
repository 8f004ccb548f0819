"""What each engine rank publishes about itself."""

from dataclasses import dataclass, field
from enum import Enum

from kvwatch.core.modes import Mode


class Check(str, Enum):
    LATCH = "latch"
    LENGTH = "length"
    CHECKSUM = "checksum"
    STATE_CHECKSUM = "state_checksum"
    FAKE_TRANSFER = "fake_transfer"


class Handoff(str, Enum):
    """How a handoff ended on decode."""

    VERIFIED = "verified"
    LENGTH_ONLY = "length_only"
    UNVERIFIED = "unverified"
    FAILED = "failed"
    FAKE = "fake"


class Total(str, Enum):
    RESERVED_TOKENS = "reserved_tokens"
    RESERVED_PAGES = "reserved_pages"
    WRITTEN_TOKENS = "written_tokens"
    WRITTEN_PAGES = "written_pages"
    UNWRITTEN_PAGES = "unwritten_pages"
    STAMPED_HANDOFFS = "stamped_handoffs"
    BLOCKED_REQUESTS = "blocked_requests"
    LOST_EVENTS = "lost_events"


# A check's outcome is one of these two, or else the reason why it was skipped.
PASSED = "verified"
FAILED = "failed"
# A check's coverage is this, or else the reason why it cannot run.
ACTIVE = "active"


@dataclass(frozen=True, kw_only=True)
class EngineFacts:
    # Host name and port. All ranks of one server share it, and it survives a restart.
    engine: str
    node: str
    rank: int
    # The ranks of an attention group see the same requests. Only the leader's are to be counted.
    leader: bool
    role: str
    model: str
    version: str
    pool_tokens: int
    page_size: int
    context_length: int
    input_limit: int


@dataclass(frozen=True, kw_only=True)
class Counters:
    """Counted since the rank started. Keys are the values of the enums above, and hook names."""

    totals: dict[str, int] = field(default_factory=dict)
    handoffs: dict[str, int] = field(default_factory=dict)
    checks: dict[str, dict[str, int]] = field(default_factory=dict)
    hook_errors: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EngineReport:
    facts: EngineFacts
    started: float
    # Rises with each write, so that silence can be told without comparing clocks.
    sequence: int
    mode: Mode
    disabled: bool
    hooks: dict[str, bool]
    coverage: dict[str, str]
    counters: Counters


@dataclass(frozen=True)
class Shutdown:
    """Ranks of `engine` that started before `time` were asked to stop."""

    engine: str
    time: float
