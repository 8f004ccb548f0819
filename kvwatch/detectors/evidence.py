"""What the detectors are given, and what they return."""

from dataclasses import dataclass, field

from kvwatch.core.findings import Kind
from kvwatch.core.stamp import PromptId


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """Decode's own account of a handoff: it will read positions `start` to `start + tokens`."""

    room: int
    # None when prefill is rightly given another prompt, as when it recomputes a retracted request.
    prompt: PromptId | None
    start: int
    tokens: int
    page_size: int
    # Decode saw this room number on another request too.
    shared_room: bool = False

    @property
    def pages(self) -> int:
        return -(-self.tokens // self.page_size)


@dataclass(frozen=True)
class Violation:
    kind: Kind
    detail: str
    counts: dict[str, int] = field(default_factory=dict)
