"""What a round finds. None of it holds a marker or an answer."""

from dataclasses import dataclass, field
from enum import Enum

from kvwatch.core.findings import Kind


class Verdict(str, Enum):
    CLEAN = "clean"
    LEAK = "leak"
    ANOMALY = "anomaly"
    INCONCLUSIVE = "inconclusive"
    # Of a signal alone: the endpoint lacks what it needs.
    UNSUPPORTED = "unsupported"


ROUND_VERDICTS = (Verdict.CLEAN, Verdict.LEAK, Verdict.ANOMALY, Verdict.INCONCLUSIVE)
HITS = (Verdict.LEAK, Verdict.ANOMALY)


class Signal(str, Enum):
    ACCEPTANCE = "acceptance"
    RECALL = "recall"
    TIMING = "timing"
    ISOLATION = "isolation"
    ECHO = "echo"
    INFLUENCE = "influence"
    ABORT_RACE = "abort_race"


@dataclass(frozen=True)
class Probe:
    """One signal's result at one length."""

    signal: Signal
    lane: str
    prompt_tokens: int
    verdict: Verdict
    outcome: str
    tokens_spent: int

    @property
    def kind(self) -> Kind | None:
        if self.verdict is not Verdict.LEAK:
            return Kind.CANARY_ANOMALY if self.verdict is Verdict.ANOMALY else None
        proven = {Signal.ACCEPTANCE: Kind.UNWRITTEN_PAGES, Signal.ISOLATION: Kind.CACHE_IDENTITY}
        return proven.get(self.signal, Kind.CANARY_LEAK)


@dataclass
class Round:
    model: str
    verdict: Verdict = Verdict.INCONCLUSIVE
    detail: str = ""
    planted_tokens: int = 0
    tokens_spent: int = 0
    # How long any of its requests was in flight.
    busy_s: float = 0.0
    # An engine or the endpoint said that it had too much to do.
    overloaded: bool = False
    # It ran to its end and found nothing, and is inconclusive for having left this untried.
    untried: str | None = None
    # The `source` of each engine on which it aborted a request.
    aborted_on: list[str] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    # The `source` of each engine that was probed and found clean.
    passed: list[str] = field(default_factory=list)

    @property
    def hit(self) -> Probe | None:
        """The gravest."""
        return next((p for verdict in HITS for p in self.probes if p.verdict is verdict), None)
