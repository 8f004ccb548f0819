"""Enters the engine's allocations, frees and steps in the table. It never waits for the device."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
import torch

from kvwatch.detectors.device.streams import Bridge
from kvwatch.detectors.interface import Pool, Seq, Violation
from kvwatch.detectors.ledger import rules, sequences
from kvwatch.detectors.ledger.page_table import (
    IDENTITY,
    PREFIX_HASH,
    READERS,
    WRITTEN,
    Entries,
    PageTable,
)
from kvwatch.detectors.ledger.sequences import Binding, SequenceState

# A finding can name the owner of a page among this many of the latest requests.
REMEMBERED_REQUESTS = 32_768
_LONGEST_NAME = 200
_MOST_WAITING_STEPS = 32
# A mask on the device, and the event to judge if it is set. Without one it is only a suspicion.
Evidence = tuple[torch.Tensor, rules.PageEvent | None]


class OwnershipTracker:
    def __init__(self, pool: Pool, bridge: Bridge) -> None:
        self.pool = pool
        self.spec = spec = pool.spec
        self.table = PageTable(spec)
        self.bridge = bridge
        self.evidence: list[Evidence] = []
        self.states: dict[Seq, SequenceState] = {}
        # Those with a violation, until they are released.
        self.violators: set[Seq] = set()
        self.names = collections.OrderedDict[int, str]()
        # A page that is in use is on the free list, so new pages are entered at once.
        self.free_list_corrupt = False
        self._slots, self._row_slots = spec.slots.view(-1), spec.slots.shape[1]
        self._serials = (1 + n % (2**31 - 1) for n in itertools.count())
        self._not_decoding: set[Seq] = set()
        # Slots that the allocator has given out and the table does not know of yet.
        self.allocated: list[torch.Tensor] = []
        # The slots of the last decode steps, and the new pages among them. These can wait until the
        # next free: only a wrong free puts a page that is in use on the free list.
        self._step_slots: list[torch.Tensor] = []
        self._step_slot_count = 0
        self._claims: list[tuple[int, int]] = []
        # Pages that are cached already count as written by nobody known.
        self.table.set_held(torch.arange(1, spec.pages + 1, device=spec.slots.device), 1)
        self.table.set_held(pool.free_pages(), 0)

    def check(self, event: rules.PageEvent) -> None:
        self.evidence.append((rules.mask(event), event))

    def suspect(self, mask: torch.Tensor) -> None:
        self.evidence.append((mask, None))

    # The allocator

    def freed(self, pages: torch.Tensor) -> None:
        self.flush_pending()
        before, holds_left = self.table.free(pages)
        self.check(rules.Release(before, pages, holds_left))
        self.suspect((before.readers > 0) & (pages > 0))

    def cleared(self) -> None:
        self._claims, self._step_slots, self._step_slot_count = [], [], 0
        for known in (self.allocated, self.states, self.violators, self._not_decoding):
            known.clear()
        self.free_list_corrupt = False
        self.table.free_all()

    def flush_pending(self) -> None:
        for slots in self.allocated:
            self.table.set_held(self.table.pages_of(slots), 1)
        self.allocated.clear()
        if self._claims:
            self._claim(torch.cat(self._step_slots), self._claims)
        self._claims, self._step_slots, self._step_slot_count = [], [], 0

    def _claim(self, slots: torch.Tensor, claims: list[tuple[int, int]]) -> None:
        """Each claim is a place in `slots`, and the owner of the page that begins there."""
        if claims:
            places, owners = self.bridge.upload(np.array(claims).T.copy())
            pages = self.table.pages_of(slots.index_select(0, places))
            self.suspect(self.table.claim(pages, owners.int()))

    # Requests

    def take(self, seq: Seq, prefix: int, tokens: int, *, written: bool) -> SequenceState | None:
        """The request now has slots for `tokens`, of which those after `prefix` are new."""
        if (row := self.pool.row(seq)) is None or seq.exemption:
            return None
        self.flush_pending()
        if state := self.states.get(seq):
            self.unbind_for_rebind(state)
        else:
            identity, serial = sequences.identity_of(seq), next(self._serials)
            state = self.states[seq] = SequenceState(seq, serial, row, identity, seq.output_tokens)
            self._not_decoding.add(seq)
            self.names[serial] = seq.id[:_LONGEST_NAME]
            if len(self.names) > REMEMBERED_REQUESTS:
                self.names.popitem(last=False)
        state.allocated, state.written = tokens, tokens if written else prefix
        state.page_count = self._pages_in(tokens)
        self.bind(state, self._pages_in(prefix))
        return state

    def extend(self, seqs: Sequence[Seq], prefixes: Sequence[int], counts: Sequence[int]) -> None:
        decoding = {}
        for seq, prefix, count in zip(seqs, prefixes, counts, strict=True):
            is_known = seq in self.states
            if is_known and count == 1 and prefix >= seq.prompt_tokens and seq.output_tokens:
                decoding[seq] = prefix + 1  # a mixed batch decodes as well
            else:
                self.take(seq, prefix, prefix + count, written=True)
        if decoding:
            self.flush_pending()
            self.decode(list(decoding), list(decoding.values()), 1)

    def decode(self, seqs: Sequence[Seq], lengths: Sequence[int], added: int) -> bool:
        """Each has slots for its length, the last `added` new. Returns whether any is new here."""
        if starting := self._not_decoding and self._not_decoding.intersection(seqs):
            for seq in starting:
                self._start_decoding(self.states[seq])
        size, count, first = self.spec.page_size, len(lengths), 1 % self.spec.page_size
        turning = [i for i, length in enumerate(lengths) if length % size == first]
        if added > 1:
            turning = [i for i, length in enumerate(lengths) if (length - 1) % size < added]
        known = [(i, s) for i in turning if i < len(seqs) and (s := self.states.get(seqs[i]))]
        is_urgent = self.violators or self.free_list_corrupt
        # Usually the only allocation since the last entry is this step's, a slot for each request.
        is_alone = len(self.allocated) == 1 and self.allocated[0].numel() == count
        if added == 1 and is_alone and len(known) == len(turning) and not is_urgent:
            self._claims += [(self._step_slot_count + i, state.serial) for i, state in known]
            self._step_slots.append(self.allocated.pop())
            self._step_slot_count += count
            if len(self._step_slots) >= _MOST_WAITING_STEPS:
                self.flush_pending()
        else:
            self.flush_pending()
            claims = [
                (self.place(state, page), state.serial)
                for i, state in known
                for page in range(state.page_count, self._pages_in(lengths[i]))
            ]
            self._claim(self._slots, claims)
        for i, state in known:
            state.page_count = max(state.page_count, -(-lengths[i] // size))
        return bool(starting)

    def mark_violation(self, state: SequenceState, violation: Violation | None) -> None:
        if violation and state.violation is None:
            state.violation = violation
            if self.states.get(state.seq) is state:
                self.violators.add(state.seq)

    def forget(self, state: SequenceState) -> None:
        """It stays among its pages' readers, until it is unbound or they are counted again."""
        del self.states[state.seq]
        self.violators.discard(state.seq)
        self._not_decoding.discard(state.seq)

    def _start_decoding(self, state: SequenceState) -> None:
        self._not_decoding.remove(state.seq)
        state.decoding = True
        if not state.reported:
            self.mark_violation(state, rules.starts_unwritten(state))

    # A request's pages

    def place(self, state: SequenceState, page_number: int) -> int:
        """Where the engine's table has the first slot of one of the request's pages."""
        return state.row * self._row_slots + page_number * self.spec.slots_per_page

    def pages_at(self, places: torch.Tensor) -> torch.Tensor:
        return self.table.pages_of(self._slots.index_select(0, places))

    def listed(self, state: SequenceState, first: int, end: int) -> torch.Tensor:
        """The request's pages, as the engine's table has them now."""
        step = self.spec.slots_per_page
        return self.table.pages_of(self.spec.slots[state.row, first * step : end * step : step])

    def held_pages(self, state: SequenceState) -> torch.Tensor:
        if state.binding is None:
            return self.listed(state, 0, 0)
        bound = state.binding.pages.long()
        if len(bound) == state.page_count:
            return bound
        return torch.cat([bound, self.listed(state, len(bound), state.page_count)])

    def bind(self, state: SequenceState, inherited: int) -> None:
        """The first `inherited` pages were there before, or came from the prefix cache."""
        table, pages = self.table, self.listed(state, 0, state.page_count)
        old, new = pages[:inherited], pages[inherited:]
        if inherited:
            table.add(READERS, old, 1)
        if len(new):
            self.suspect(table.claim(new, torch.full_like(new, state.serial, dtype=torch.int32)))
        entries = table.read(pages)
        if inherited:
            hit, is_shared = Entries(entries.cells[:inherited]), self.spec.has_prefix_cache
            hashes = self._prefix_hashes(state, len(old)) if is_shared else None
            self.check(rules.PrefixHit(hit, state, hashes, self.spec.page_size))
        state.binding = Binding(pages.int(), entries.generation.clone())
        if state.allocated >= state.seq.prompt_tokens:
            state.prefix_hashes = None

    def unbind_for_rebind(self, state: SequenceState) -> None:
        """A new binding would hide any page that the request has lost."""
        if binding := state.binding:
            self.check(rules.Holding(self.table.read(binding.pages), state, binding.generations))
        self.unbind(state)

    def unbind(self, state: SequenceState) -> torch.Tensor:
        """Let go of the pages, and record what they hold for those who will find them cached."""
        self.flush_pending()
        pages = self.held_pages(state)
        state.binding = None
        self.table.add(READERS, pages, -1)
        if not (self.spec.has_prefix_cache and len(pages)):
            return pages
        size, entries = self.spec.page_size, self.table.read(pages)
        # A request that began with a gap never fills it.
        is_whole = state.decoding and state.written >= state.allocated
        written = state.seq.committed_tokens if is_whole else state.written
        filled = np.clip(written - np.arange(len(pages)) * size, 0, size).astype(np.int32)
        content = entries.cells.clone()
        content[:, WRITTEN] = self.bridge.upload(filled)
        content[:, PREFIX_HASH] = self._prefix_hashes(state, len(pages))
        content[:, IDENTITY] = state.identity
        own = (entries.owner == state.serial)[:, None]
        self.table.cells.index_copy_(0, pages, torch.where(own, content, entries.cells))
        return pages

    def _prefix_hashes(self, state: SequenceState, pages: int) -> torch.Tensor:
        """Worked out once for the whole prompt, as each of its chunks needs them."""
        if state.decoding or state.prefix_hashes is None or len(state.prefix_hashes) < pages:
            seq = state.seq
            count = max(pages, self._pages_in(seq.prompt_tokens + seq.output_tokens))
            hashes = sequences.prefix_hashes(seq.token_ids(), count, self.spec.page_size)
            state.prefix_hashes = self.bridge.upload(hashes)
        return state.prefix_hashes[:pages]

    def _pages_in(self, tokens: int) -> int:
        return -(-tokens // self.spec.page_size)
