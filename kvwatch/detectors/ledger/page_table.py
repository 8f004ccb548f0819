"""The state of every page, on the device of the engine's table. Nothing here waits for it."""

import torch

from kvwatch.detectors.interface import PoolSpec

GENERATION, OWNER, HELD, READERS, PREVIOUS, WRITTEN, PREFIX_HASH, IDENTITY, SEAL = range(9)
# The serial of a request that this rank has not seen, such as one whose pages came from storage.
STRANGER = 2**31 - 1


class _Column:
    def __init__(self, number: int) -> None:
        self._number = number

    def __get__(self, entries: "Entries", _kind: type) -> torch.Tensor:
        return entries.cells.select(1, self._number)


class Entries:
    """A copy of some pages' rows. Requests go by their serial numbers, and 0 is nobody."""

    # Rises each time that the page is freed or given out.
    generation = _Column(GENERATION)
    owner = _Column(OWNER)
    held = _Column(HELD)
    readers = _Column(READERS)
    # Whose content it last held.
    previous = _Column(PREVIOUS)
    # These three are entered when the owner hands the page to the prefix cache: the tokens
    # written, a hash of the prompt up to the page's end, and one of the salt and adapter.
    written = _Column(WRITTEN)
    prefix_hash = _Column(PREFIX_HASH)
    identity = _Column(IDENTITY)
    # Its digest from when it was complete, or 0.
    seal = _Column(SEAL)

    def __init__(self, cells: torch.Tensor) -> None:
        self.cells = cells

    @property
    def last_owner(self) -> torch.Tensor:
        """Whose content it holds, even if it has been freed."""
        owner = self.owner
        return torch.where(owner > 0, owner, self.previous)


class PageTable:
    """Ids from outside the pool are mapped to page 0."""

    def __init__(self, spec: PoolSpec) -> None:
        self.pages = spec.pages
        self.cells = spec.slots.new_zeros((spec.pages + 1, SEAL + 1), dtype=torch.int32)
        self.columns = self.cells.unbind(1)
        self._slots_per_page = spec.slots_per_page
        self._one = self.cells.new_ones(1)

    def bounded(self, page_ids: torch.Tensor) -> torch.Tensor:
        """One stray index would kill a GPU."""
        return page_ids.long().clamp(0, self.pages + 1).remainder_(self.pages + 1)

    def pages_of(self, slots: torch.Tensor) -> torch.Tensor:
        size = self._slots_per_page  # a shift costs a fraction of a division
        return self.bounded(slots // size if size & size - 1 else slots >> size.bit_length() - 1)

    def read(self, pages: torch.Tensor) -> Entries:
        return Entries(self.cells.index_select(0, pages))

    def set_held(self, pages: torch.Tensor, held: int) -> None:
        self.columns[HELD].index_fill_(0, pages, held)

    def raise_generations(self, pages: torch.Tensor) -> None:
        self.columns[GENERATION].index_add_(0, pages, self._one.expand(len(pages)))

    def free_all(self) -> None:
        """In place: the pool has left little memory beside it."""
        self.columns[PREVIOUS].copy_(Entries(self.cells).last_owner)
        self.columns[GENERATION].add_(1)
        self.cells[:, OWNER:PREVIOUS] = 0
        self.cells[:, WRITTEN:] = 0
