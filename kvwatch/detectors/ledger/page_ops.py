"""What healthy traffic does to the page table. Each operation is one launch, at any length.

An operation only raises the step's flag, and keeps what diagnosis needs to apply the page rules. It
must raise it wherever a rule would. Where a device cannot say yet, it keeps that in any case.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from kvwatch.detectors.device.streams import Bridge
from kvwatch.detectors.interface import Int64s, PageBytes

# Some of a request's pages: the place of the first in the engine's table, its serial, and how many.
Run = tuple[int, int, int]
# No request has this serial, so a page given it as its sealer is only checked.
NOBODY = -1
# Far more steps than an engine has in flight.
_FLAGS = 4096


class Flags:
    """A word for each step, in host memory that a kernel can write to. So it needs no copy."""

    def __init__(self, bridge: Bridge) -> None:
        self.words = bridge.shared(_FLAGS, torch.int32).zero_()
        self.are_raised = self.words.numpy()
        self.current = 0

    def close(self) -> int:
        """Returns the place of the current one, and begins the next."""
        closed, self.current = self.current, (self.current + 1) % _FLAGS
        self.are_raised[self.current] = 0
        return closed


@dataclass(slots=True)
class Taking:
    """A request is bound to so many pages, from this place of the engine's table on."""

    place: int
    count: int
    # The first so many were there before, or came from the prefix cache.
    inherited: int
    serial: int
    identity: int
    # What its own tokens give for those. None where nothing may be shared.
    hashes: torch.Tensor | None


@dataclass(slots=True)
class Marks:
    """What a request leaves in each of its slots. Later ones below count first."""

    # Up to this position it is a stranger's, as the rest of a copied page is.
    stranger_end: int = 0
    # Up to this one it is `mark`.
    end: int = 0
    mark: int = 0
    # From the first to the second it is its serial, and from there to the third the negative.
    decoded: int = 0
    committed: int = 0
    drafted: int = 0


@dataclass(slots=True, kw_only=True)
class Leaving:
    """What a request enters of its pages: those of its binding, and then those of its row."""

    bound: torch.Tensor
    # Where the engine's table has the rest, and how many there are in all.
    place: int
    count: int
    serial: int
    # It stops reading them.
    lets_go: bool
    # Those of the binding, if they are to be checked.
    generations: torch.Tensor | None
    marks: Marks
    # With these, its own pages are described for the prefix cache.
    hashes: torch.Tensor | None
    written: int
    identity: int


class PageOps(Protocol):
    """Page ids come and go in 32 bits. What is kept is rows of the table as they were, or None."""

    def hold(self, slots: torch.Tensor) -> None:
        """The allocator has given these out."""

    def claim(self, slots: torch.Tensor, claims: Int64s) -> bool:
        """Takes a row of places among the slots, and one of new owners. False if all is well."""

    def bind(self, taking: Taking) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Returns the pages, their generations, and what is kept of the inherited ones."""

    def leave(self, leaving: Leaving) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the pages, and what is kept of the bound ones."""

    def free(self, page_ids: torch.Tensor) -> torch.Tensor | None:
        """Each row that is kept ends with its page's id. Of a page named twice, one is not held."""

    def seal(
        self,
        content: PageBytes,
        runs: Sequence[Run],
        more: torch.Tensor | range,
        sealer: int,
        then: Callable[[torch.Tensor], None],
    ) -> None:
        """Checks the pages that have a seal, and seals those that their sealer owns.

        `then` may get rows of id, generation, owner and previous owner. The id is 0 unless the
        page's seal is broken.
        """
