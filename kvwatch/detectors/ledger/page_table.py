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
        self._content = self.cells[:, WRITTEN:]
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

    def add(self, column: int, pages: torch.Tensor, change: int) -> None:
        self.columns[column].index_add_(0, pages, self._one.expand(len(pages)), alpha=change)

    def claim(self, pages: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        """These pages are new to their owners. Returns which of them somebody else had."""
        earlier = self.columns[OWNER].index_select(0, pages)
        self.set_held(pages, 1)
        self.add(READERS, pages, 1)
        self.add(GENERATION, pages, 1)
        self.columns[OWNER].index_copy_(0, pages, owners)
        self._content.index_fill_(0, pages, 0)
        return earlier.logical_or(self.columns[READERS].index_select(0, pages) > 1)

    def free(self, pages: torch.Tensor) -> tuple[Entries, torch.Tensor]:
        """Returns them as they were, and how many holds each had left."""
        before = self.read(pages)
        # Counting down also finds a page that one call names twice.
        self.add(HELD, pages, -1)
        left = self.columns[HELD].index_select(0, pages)
        self.cells.index_copy_(0, pages, _freed(before))
        return before, left

    def free_all(self) -> None:
        self.cells.copy_(_freed(Entries(self.cells)))
        self.columns[READERS].zero_()


def _freed(before: Entries) -> torch.Tensor:
    after = torch.zeros_like(before.cells)
    after[:, GENERATION] = before.generation + 1
    after[:, READERS] = before.readers
    after[:, PREVIOUS] = before.last_owner
    return after
