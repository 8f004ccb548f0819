"""What is known about a deployment's engines, whichever way it was learnt."""

import socket
from dataclasses import dataclass, field

from kvwatch.core.reports import DEFAULT_ENGINE_KIND, EngineReport, Setup

PREFILL, DECODE, UNIFIED = "prefill", "decode", "unified"
# SGLang's input limit is the lesser of pool and context, less this.
LIMIT_MARGIN = 6


@dataclass(frozen=True)
class RankSize:
    # Such as "DP1" or "rank 3". Empty for an engine's only pool.
    name: str
    pool_tokens: int
    input_limit: int

    @property
    def capacity(self) -> int:
        """Before 0.5.22, a context-parallel rank gives only its own share as the pool."""
        whole = self.input_limit <= self.pool_tokens
        return self.pool_tokens if whole else self.input_limit + LIMIT_MARGIN


@dataclass(frozen=True, kw_only=True)
class DirectAccess:
    """What it takes to send an engine requests without its router."""

    bootstrap_port: int | None = None
    dp_ranks: int = 1
    # 0 if prompts are not prefilled in chunks.
    chunk_tokens: int = 0
    keeps_prefixes: bool = True
    pipeline_stages: int = 1
    # What a decode node wants free beyond a prompt before it takes it.
    reserved_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Engine:
    """None stands for what cannot be seen."""

    kind: str = DEFAULT_ENGINE_KIND
    # Its address, its log, or the name that its hooks give it.
    source: str
    # Other addresses at which it answered.
    also_at: tuple[str, ...] = ()
    # Host name and port, as its hooks would give them.
    name: str
    # Changes when the engine restarts.
    instance: str = ""
    role: str
    model: str
    version: str | None
    ranks: tuple[RankSize, ...]
    unseen_ranks: int = 0
    page_size: int | None
    context_length: int | None
    setup: Setup = field(default_factory=Setup)
    reports: tuple[EngineReport, ...] = ()
    # None unless `source` is its address.
    direct: DirectAccess | None = None
    # A log shows neither the hooks nor the input limit, which is then worked out.
    from_log: bool = False
    # What the engine's own detectors have logged.
    canary_tokens: int = 0
    checksum_skipped: bool = False

    @property
    def is_local(self) -> bool:
        return self.name.rpartition(":")[0] == socket.gethostname()

    @property
    def build(self) -> str:
        return f"{self.kind} {self.version}"

    @property
    def pool_tokens(self) -> int:
        return min(rank.capacity for rank in self.ranks)

    @property
    def input_limit(self) -> int:
        return min(rank.input_limit for rank in self.ranks)


@dataclass(frozen=True)
class Fix:
    """A change to an engine, from `release` on, that a preflight `check` looks for."""

    check: str
    name: str
    release: str
    without_it: str
    leaks_without_it: bool = False


@dataclass(frozen=True)
class Survey:
    engines: list[Engine] = field(default_factory=list)
    # Source -> why it could not be read.
    unreadable: dict[str, str] = field(default_factory=dict)
    # The workers that the router lists as unhealthy, and so sends nothing.
    unrouted: frozenset[str] = frozenset()

    def __or__(self, other: "Survey") -> "Survey":
        unreadable = self.unreadable | other.unreadable
        return Survey(self.engines + other.engines, unreadable, self.unrouted | other.unrouted)
