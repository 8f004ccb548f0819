"""The state of every page, on the pool's device. No method here waits for the device."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from kvwatch.detectors.evidence import Page

# The columns, in the order of `Page`.
GENERATION, OWNER, HELD, READERS, PREVIOUS, WRITTEN, LINEAGE, IDENTITY, SEAL = range(
    len(dataclasses.fields(Page))
)


@dataclass
class Evidence:
    """Device tensors, read only if some element of `suspicious` is set."""

    suspicious: torch.Tensor


@dataclass
class Release(Evidence):
    pages: torch.Tensor
    before: torch.Tensor


@dataclass
class Adoption(Evidence):
    holder: Any
    cells: torch.Tensor
    lineages: torch.Tensor | None


@dataclass
class Rebinding(Evidence):
    holder: Any
    generations: torch.Tensor
    cells: torch.Tensor


@dataclass
class SealCheck(Evidence):
    pages: torch.Tensor
    cells: torch.Tensor
    digests: torch.Tensor
    # The request that was ending, if this was its last check.
    holder: Any


class Table:
    """Page 0 is the engine's padding. Ids from outside the pool are mapped to it."""

    def __init__(self, pages: int, page_size: int, device: torch.device) -> None:
        self.pages = pages
        self.page_size = page_size
        self.cells = torch.zeros((pages + 1, SEAL + 1), dtype=torch.int32, device=device)
        self.columns = self.cells.unbind(1)
        self.evidence: list[Evidence] = []
        self._content = self.cells[:, WRITTEN:]
        self._one = torch.ones(1, dtype=torch.int32, device=device)

    def bounded(self, page_ids: torch.Tensor) -> torch.Tensor:
        """One stray index would kill a GPU."""
        return page_ids.long().clamp(0, self.pages + 1).remainder_(self.pages + 1)

    def pages_of(self, slots: torch.Tensor) -> torch.Tensor:
        return self.bounded(slots if self.page_size == 1 else slots // self.page_size)

    def read(self, pages: torch.Tensor) -> torch.Tensor:
        return self.cells.index_select(0, pages)

    def allocate(self, pages: torch.Tensor) -> None:
        self.columns[HELD].index_fill_(0, pages, 1)

    def release_unused(self, pages: torch.Tensor) -> None:
        self.columns[HELD].index_fill_(0, pages, 0)

    def add_readers(self, pages: torch.Tensor, change: int) -> None:
        self.columns[READERS].index_add_(0, pages, self._one.expand(len(pages)), alpha=change)

    def claim(self, pages: torch.Tensor, owners: torch.Tensor) -> None:
        """These pages are new to their owners, so nobody else may be reading them."""
        taken = self.read(pages)[:, OWNER] != 0
        self.allocate(pages)
        self.add_readers(pages, 1)
        self.columns[GENERATION].index_add_(0, pages, self._one.expand(len(pages)))
        self.columns[OWNER].index_copy_(0, pages, owners)
        self._content.index_fill_(0, pages, 0)
        self.evidence.append(Evidence(taken | (self.columns[READERS].index_select(0, pages) > 1)))

    def free(self, pages: torch.Tensor) -> None:
        before, held = self.read(pages), self.columns[HELD]
        # Counting down also finds a page that one call names twice.
        held.index_add_(0, pages, self._one.expand(len(pages)), alpha=-1)
        suspicious = (held.index_select(0, pages) < 0) | (before[:, READERS] > 0)
        self.evidence.append(Release(suspicious & (pages > 0), pages, before))
        self.cells.index_copy_(0, pages, _freed(before))

    def free_all(self) -> None:
        self.cells.copy_(_freed(self.cells))
        self.columns[READERS].zero_()


def _freed(before: torch.Tensor) -> torch.Tensor:
    after, owner = torch.zeros_like(before), before[:, OWNER]
    after[:, GENERATION] = before[:, GENERATION] + 1
    after[:, READERS] = before[:, READERS]
    after[:, PREVIOUS] = torch.where(owner > 0, owner, before[:, PREVIOUS])
    return after
