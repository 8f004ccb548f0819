"""What an engine's adapter gives the detectors.

It then calls `Ledger` and its `pools`, `HandoffSender`, `HandoffReceiver` and `Tripwire`. Their
docstrings give the order of the calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch

from kvwatch.core.findings import Kind, PageMap
from kvwatch.core.reports import Check, Handoff, Total

# A transport's "done" can overtake the row and the bytes. Only a read that began this long after
# it can fail a request.
GRACE_S = 2.0
Int64s = npt.NDArray[np.int64]
Ids = Sequence[int] | Int64s


@dataclass(frozen=True)
class Violation:
    kind: Kind
    detail: str
    counts: dict[str, int] = field(default_factory=dict)
    # The serial number of the request whose data was at risk.
    other: int = 0
    pages: PageMap | None = None


class Seq(Protocol):
    """One request, as it is now. It is the same object for as long as the request lasts."""

    id: str
    # All but its tokens that decides who may share its KV, such as a salt or an adapter.
    identity: tuple[object, ...]

    @property
    def exemption(self) -> str | None:
        """Why the engine may move its pages without saying so."""

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def output_tokens(self) -> int: ...

    @property
    def committed_tokens(self) -> int:
        """Those whose KV the engine keeps."""

    @property
    def allocated_tokens(self) -> int:
        """Those that it has slots for, drafts included."""

    @property
    def is_running(self) -> bool:
        """False once it has ended or been preempted, when nobody reads its steps."""

    def token_ids(self) -> Int64s | None:
        """Prompt and output. None where they do not say what the KV holds, as with media."""

    def fail(self, message: str) -> None:
        """End it with an error, before the result of the step in hand reaches its client."""


@dataclass(frozen=True, kw_only=True)
class PoolSpec:
    name: str
    # They are numbered from 1. Page 0 is padding.
    pages: int
    page_size: int
    # The engine's own table, of slots by row and position. Where it lists pages, a slot is a page.
    slots: torch.Tensor
    slots_per_page: int
    # Without one, no request may read another's page.
    has_prefix_cache: bool


class Pool(Protocol):
    """Who owns which page, by the engine's account."""

    spec: PoolSpec

    def row(self, seq: Seq) -> int | None:
        """In `spec.slots`."""

    def free_pages(self) -> torch.Tensor: ...

    def set_free_pages(self, pages: torch.Tensor) -> None: ...

    def has_queued_frees(self) -> bool: ...

    def evict_cache(self) -> None:
        """Free all cached pages that no request uses."""


class StateSlots(Protocol):
    """A pool of state that requests hold beside their pages. Its slots are numbered from 1."""

    count: int

    def free_slots(self) -> torch.Tensor: ...

    def set_free_slots(self, slots: torch.Tensor) -> None: ...


class Window(StateSlots, Protocol):
    """The pages of sliding-window layers. Each goes with one page of the main pool, for a while."""

    tokens: int
    # The engine's own table: for each token's slot in the main pool, that in this one, or 0.
    mapping: torch.Tensor

    def evicted_tokens(self, seq: Seq) -> int: ...


class Recurrent(StateSlots, Protocol):
    # The engine's own table, of each row's one slot.
    by_row: torch.Tensor


class PageBytes(Protocol):
    """A pool's content, which another process may hold. Work is done in the order asked."""

    # Whether `digest` answers only after it has returned.
    is_remote: bool

    def digest(self, pages: torch.Tensor, then: Callable[[torch.Tensor], None]) -> None:
        """Give `then` one number for each page, on the caller's thread."""

    def zero(self, pages: torch.Tensor | None) -> None:
        """After the forward pass in flight. None stands for all."""


class Storage(Protocol):
    """Holds copies of host pages by key, for other engines too. Its calls may wait."""

    def digest(self, host_page: int) -> bytes:
        """Eight bytes, from the content that the host page has now."""

    def has_entry(self, key: str) -> bool: ...

    def read_seals(self, keys: Sequence[str], number: int) -> list[bytes]:
        """Empty where there is none."""

    def create_seal(self, key: str, number: int, seal: bytes) -> None:
        """Of several that are created with one key and number, the first stays."""

    def drop(self, key: str, seals: int) -> None:
        """Remove the entry and so many of its seals."""


class RankVote(Protocol):
    def combine(self, votes: Sequence[int]) -> Sequence[int]:
        """The highest vote for each place. Every rank calls it, whatever it has found."""


class Sink(Protocol):
    """Takes findings and counts, from any thread and without waiting."""

    gauges: dict[str, float]

    @property
    def blocks(self) -> bool:
        """Whether a finding is to fail its request."""

    def report(
        self,
        kind: Kind,
        detail: str,
        *,
        request_id: str | None,
        counts: dict[str, int],
        previous_owner: str | None = ...,
        peer: str = ...,
        prompt_key: str = ...,
        blocked: bool = ...,
        pages: PageMap | None = ...,
        is_provisional: bool = ...,
    ) -> None: ...

    def blind(self, detail: str) -> None: ...

    def add(self, total: Total, amount: int = 1) -> None: ...

    def count_checks(self, outcomes: dict[Check, str]) -> None: ...

    def count_handoff(self, result: Handoff, outcomes: dict[Check, str]) -> None: ...

    def is_due(self, topic: str, every_s: float) -> bool: ...

    def prompt_key(self, prompt: object) -> str: ...
