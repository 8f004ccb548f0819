"""What the detectors are given, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvwatch.core.findings import Kind
from kvwatch.core.page_maps import PageMap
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
    # Whether decode's prompt starts with the given one.
    begins_with: Callable[[PromptId], bool] = lambda _prompt: False

    @property
    def pages(self) -> int:
        return -(-self.tokens // self.page_size)


@dataclass(frozen=True)
class Page:
    """One page's entry in the ledger. Requests go by their serial numbers, and 0 is nobody."""

    # Rises each time that it is freed or given out.
    generation: int = 0
    owner: int = 0
    held: int = 0
    readers: int = 0
    # Whose content it last held.
    previous: int = 0
    # These three are entered when the owner hands the page to the prefix cache: the tokens
    # written, a hash of the prompt up to the page's end, and one of the salt and adapter.
    written: int = 0
    lineage: int = 0
    identity: int = 0
    # Its digest from when it was complete, or 0.
    seal: int = 0

    @property
    def last_owner(self) -> int:
        """Whose content it holds, even if it has been freed."""
        return self.owner or self.previous


@dataclass(frozen=True)
class Violation:
    kind: Kind
    detail: str
    counts: dict[str, int] = field(default_factory=dict)
    # The serial number of the request whose data was at risk.
    other: int = 0
    pages: PageMap | None = None
