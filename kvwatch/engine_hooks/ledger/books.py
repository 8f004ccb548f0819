"""Enters the engine's allocations, frees and steps in the table. It never waits for the device."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvwatch.detectors import unwritten_pages
from kvwatch.detectors.evidence import Violation
from kvwatch.engine_hooks.ledger import holders
from kvwatch.engine_hooks.ledger.holders import Binding, Holder
from kvwatch.engine_hooks.ledger.table import (
    GENERATION,
    HELD,
    IDENTITY,
    LINEAGE,
    OWNER,
    WRITTEN,
    Adoption,
    Rebinding,
    Table,
)
from kvwatch.engine_hooks.stream import Bridge

# A finding can name the owner of a page among this many of the latest requests.
REMEMBERED_REQUESTS = 32_768
_LONGEST_NAME = 200
_MOST_WAITING_STEPS = 32


class Books:
    def __init__(self, table: Table, rows: torch.Tensor, bridge: Bridge, *, sharing: bool) -> None:
        """`rows` is the engine's table from request and position to slot.

        Without `sharing` there is no prefix cache, and no request may read another's page.
        """
        self.table = table
        self.bridge = bridge
        self.sharing = sharing
        self.holders: dict[Any, Holder] = {}
        # Those with a violation, until they are released.
        self.doomed: set[Any] = set()
        self.names: collections.OrderedDict[int, str] = collections.OrderedDict()
        self._rows = rows
        self._slots = rows.view(-1)
        self._page_size = table.page_size
        self._serials = (1 + n % (2**31 - 1) for n in itertools.count())
        self._not_decoding: set[Any] = set()
        # Slots that the allocator has given out and the table does not know of yet.
        self._allocated: list[torch.Tensor] = []
        # The slots of the last decode steps, and the new pages among them. These can wait until the
        # next free: only a wrong free puts a page that is in use on the free list.
        self._step_slots: list[torch.Tensor] = []
        self._step_slot_count = 0
        self._claims: list[tuple[int, int]] = []
        # Such a free has been found and not mended, so they no longer wait.
        self.is_troubled = False

    # The allocator

    def allocated(self, slots: torch.Tensor) -> None:
        self._allocated.append(slots)

    def freed(self, pages: torch.Tensor) -> None:
        self.catch_up()
        self.table.free(pages)

    def cleared(self) -> None:
        self._claims, self._step_slots, self._step_slot_count = [], [], 0
        for known in (self._allocated, self.holders, self.doomed, self._not_decoding):
            known.clear()
        self.is_troubled = False
        self.table.free_all()

    def catch_up(self) -> None:
        for slots in self._allocated:
            self.table.allocate(self.table.pages_of(slots))
        self._allocated.clear()
        if self._claims:
            self._claim(torch.cat(self._step_slots), self._claims)
        self._claims, self._step_slots, self._step_slot_count = [], [], 0

    def _claim(self, slots: torch.Tensor, claims: list[tuple[int, int]]) -> None:
        """Each claim is a place in `slots`, and the owner of the page that begins there."""
        if claims:
            places, owners = self.bridge.upload(np.array(claims).T.copy())
            self.table.claim(self.table.pages_of(slots.index_select(0, places)), owners.int())

    # Requests

    def take(self, req: Any, prefix: int, tokens: int, *, written: bool) -> Holder | None:
        """The request's row now holds `tokens` slots, of which those after `prefix` are new."""
        if holders.exemption(req):
            return None
        self.catch_up()
        holder = self.holders.get(req)
        if holder is None:
            identity, serial = holders.identity_of(req), next(self._serials)
            holder = Holder(req, serial, req.kv.req_pool_idx, identity, len(req.output_ids))
            self.holders[req] = holder
            self._not_decoding.add(req)
            self.names[serial] = str(req.rid)[:_LONGEST_NAME]
            if len(self.names) > REMEMBERED_REQUESTS:
                self.names.popitem(last=False)
        else:
            self.loosen(holder)
        holder.tokens, holder.written = tokens, tokens if written else prefix
        holder.page_count = self._pages_in(tokens)
        self.bind(holder, self._pages_in(prefix))
        return holder

    def extend(self, reqs: Sequence[Any], prefixes: Sequence[int], counts: Sequence[int]) -> None:
        decoding = []
        for req, prefix, count in zip(reqs, prefixes, counts, strict=True):
            holder = self.holders.get(req)
            if holder and count == 1 and prefix >= len(req.origin_input_ids) and req.output_ids:
                decoding.append((req, prefix + 1))  # a mixed batch decodes as well
            elif req.kv.req_pool_idx is not None:
                self.take(req, prefix, prefix + count, written=True)
        if decoding:
            self.catch_up()
            self.decode([req for req, _ in decoding], [length for _, length in decoding])

    def decode(self, reqs: Sequence[Any], lengths: Sequence[int]) -> bool:
        """`lengths` include the token that this step writes. Returns whether any request is new."""
        if starting := self._not_decoding and self._not_decoding.intersection(reqs):
            for req in starting:
                self._start_decoding(self.holders[req])
        size, first = self._page_size, 1 % self._page_size
        turning = [i for i, length in enumerate(lengths) if length % size == first]
        known = [(i, h) for i in turning if i < len(reqs) and (h := self.holders.get(reqs[i]))]
        for i, holder in known:
            holder.page_count = lengths[i] // size + first
        urgent = self.doomed or self.is_troubled
        # Usually the only allocation since the last entry is this step's, a slot for each request.
        alone = len(self._allocated) == 1 and self._allocated[0].numel() == len(lengths)
        if alone and len(known) == len(turning) and not urgent:
            slots = self._allocated.pop()
            self._claims += [(self._step_slot_count + i, holder.serial) for i, holder in known]
            self._step_slots.append(slots)
            self._step_slot_count += len(lengths)
            if len(self._step_slots) >= _MOST_WAITING_STEPS:
                self.catch_up()
        else:
            self.catch_up()
            self._claim(
                self._slots, [(self.place(h, h.page_count - 1), h.serial) for _, h in known]
            )
        return bool(starting)

    def release(self, req: Any) -> torch.Tensor:
        """The engine is about to free the request's pages, or cache them. Returns them."""
        holder = self.holders[req]
        self.forget(holder)
        return self.unbind(holder)

    def doom(self, holder: Holder, violation: Violation | None) -> None:
        if violation and holder.violation is None:
            holder.violation = violation
            if self.holders.get(holder.req) is holder:
                self.doomed.add(holder.req)

    def forget(self, holder: Holder) -> None:
        """It stays among its pages' readers, until it is unbound or they are counted again."""
        del self.holders[holder.req]
        self.doomed.discard(holder.req)
        self._not_decoding.discard(holder.req)

    def _start_decoding(self, holder: Holder) -> None:
        self._not_decoding.remove(holder.req)
        holder.decoding = True
        if not holder.reported:
            self.doom(holder, unwritten_pages.detect_at_first_step(holder.tokens, holder.written))

    # A request's pages

    def place(self, holder: Holder, page_number: int) -> int:
        """Where the engine's table has the first slot of one of the request's pages."""
        return holder.row * self._rows.shape[1] + page_number * self._page_size

    def pages_at(self, places: torch.Tensor) -> torch.Tensor:
        return self.table.pages_of(self._slots.index_select(0, places))

    def row(self, holder: Holder, first: int, end: int) -> torch.Tensor:
        """The request's pages, as the engine's table has them now."""
        size = self._page_size
        return self.table.pages_of(self._rows[holder.row, first * size : end * size : size])

    def held_pages(self, holder: Holder) -> torch.Tensor:
        if holder.binding is None:
            return self.row(holder, 0, 0)
        bound = holder.binding.pages.long()
        if len(bound) == holder.page_count:
            return bound
        return torch.cat([bound, self.row(holder, len(bound), holder.page_count)])

    def bind(self, holder: Holder, inherited: int) -> None:
        """The first `inherited` pages were there before, or came from the prefix cache."""
        table, pages = self.table, self.row(holder, 0, holder.page_count)
        old, new = pages[:inherited], pages[inherited:]
        if inherited:
            table.add_readers(old, 1)
        if len(new):
            table.claim(new, torch.full_like(new, holder.serial, dtype=torch.int32))
        cells = table.read(pages)
        if inherited:
            self._check_inherited(holder, cells[:inherited])
        holder.binding = Binding(pages.int(), cells[:, GENERATION].clone())
        if holder.tokens >= len(holder.req.origin_input_ids):
            holder.lineages = None

    def loosen(self, holder: Holder) -> None:
        """Unbind a request that will be bound again, and note any page that it has lost."""
        if binding := holder.binding:
            cells = self.table.read(binding.pages)
            self.table.evidence.append(
                Rebinding(binding.lost(cells), holder, binding.generations, cells)
            )
        self.unbind(holder)

    def unbind(self, holder: Holder) -> torch.Tensor:
        """Let go of the pages, and record what they hold for those who will find them cached."""
        self.catch_up()
        pages = self.held_pages(holder)
        holder.binding = None
        self.table.add_readers(pages, -1)
        if not (self.sharing and len(pages)):
            return pages
        size, cells = self._page_size, self.table.read(pages)
        # A request that began with a gap never fills it.
        whole = holder.decoding and holder.written >= holder.tokens
        written = holder.req.kv.kv_committed_len if whole else holder.written
        filled = np.clip(written - np.arange(len(pages)) * size, 0, size).astype(np.int32)
        content = cells.clone()
        content[:, WRITTEN] = self.bridge.upload(filled)
        content[:, LINEAGE] = self._lineages(holder, len(pages))
        content[:, IDENTITY] = holder.identity
        own = cells[:, OWNER : OWNER + 1] == holder.serial
        self.table.cells.index_copy_(0, pages, torch.where(own, content, cells))
        return pages

    def _check_inherited(self, holder: Holder, cells: torch.Tensor) -> None:
        """The device's form of the detectors that `inquiry` applies to a page from the cache."""
        owner, lineage, expected = cells[:, OWNER], cells[:, LINEAGE], None
        # A page with no owner was written by a request that the ledger does not follow.
        wrong = (owner != holder.serial) & (owner != 0)
        if self.sharing:
            expected = self._lineages(holder, len(cells))
            other_tokens = (lineage != expected) & (lineage != 0) & (expected != 0)
            unwritten = cells[:, WRITTEN] < self._page_size
            wrong &= other_tokens | unwritten | (cells[:, IDENTITY] != holder.identity)
        wrong |= cells[:, HELD] < 1
        self.table.evidence.append(Adoption(wrong, holder, cells, expected))

    def _lineages(self, holder: Holder, pages: int) -> torch.Tensor:
        """Worked out once for the whole prompt, as each of its chunks needs them."""
        if holder.decoding or holder.lineages is None or len(holder.lineages) < pages:
            req = holder.req
            count = max(pages, self._pages_in(len(req.origin_input_ids) + len(req.output_ids)))
            holder.lineages = self.bridge.upload(holders.lineages(req, count, self._page_size))
        return holder.lineages[:pages]

    def _pages_in(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
