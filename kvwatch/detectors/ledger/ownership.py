"""Enters the engine's allocations, frees and steps in the table. It never waits for the device."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from kvwatch.detectors.device.streams import Bridge
from kvwatch.detectors.interface import Ids, Pool, Seq, Violation
from kvwatch.detectors.ledger import rules, sequences
from kvwatch.detectors.ledger.authors import Authors
from kvwatch.detectors.ledger.page_table import (
    IDENTITY,
    OWNER,
    PREFIX_HASH,
    READERS,
    STRANGER,
    WRITTEN,
    Entries,
    PageTable,
)
from kvwatch.detectors.ledger.sequences import Binding, SequenceState

_MOST_WAITING_STEPS = 32
# A mask on the device, and the event to judge or the function to call if it is set.
Evidence = tuple[torch.Tensor, rules.PageEvent | Callable[[], None] | None]
# Some of a request's pages: the place of the first in the engine's table, its serial, and how many.
Run = tuple[int, int, int]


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
        self.authors = Authors(spec)
        # Those whose pages have been bound anew, for whoever follows the engine's table.
        self.on_bind: Callable[[SequenceState], None] = lambda _state: None
        # A page that is in use is on the free list, so new pages are entered at once.
        self.free_list_corrupt = False
        self._slots, self._row_slots = spec.slots.view(-1), spec.slots.shape[1]
        self._serials = (1 + n % (STRANGER - 1) for n in itertools.count())
        self._not_decoding: set[Seq] = set()
        # Slots that the allocator has given out and the table does not know of yet.
        self.allocated: list[torch.Tensor] = []
        # The new pages of the last decode steps can wait until the next free: only a wrong free
        # puts a page that is in use on the free list.
        self._waited_steps = self._step_slot_count = 0
        self._step_slots: list[torch.Tensor] = []
        # A place among those slots, and the owner of the page that begins there.
        self._claims: list[tuple[int, int]] = []
        self._grown: list[Run] = []
        # Pages that are cached already count as written by nobody known.
        self.table.set_held(torch.arange(1, spec.pages + 1, device=spec.slots.device), 1)
        self.table.set_held(pool.free_pages(), 0)

    @property
    def step_slots(self) -> torch.Tensor | None:
        """What the allocator gave for the last decode step, while its pages are not yet claimed."""
        return self._step_slots[-1] if self._step_slots else None

    def check(self, event: rules.PageEvent) -> None:
        self.evidence.append((rules.mask(event), event))

    def suspect(self, mask: torch.Tensor, look_closer: Callable[[], None] | None = None) -> None:
        self.evidence.append((mask, look_closer))

    # The allocator

    def freed(self, pages: torch.Tensor) -> None:
        self.flush_pending()
        before, holds_left = self.table.free(pages)
        self.check(rules.Release(before, pages, holds_left))
        self.suspect((before.readers > 0) & (pages > 0))

    def cleared(self) -> None:
        self._drop_pending()
        for known in (self.states, self.violators, self._not_decoding):
            known.clear()
        self.free_list_corrupt = False
        self.table.free_all()

    def flush_pending(self) -> None:
        table = self.table
        if self.allocated:
            table.set_held(table.pages_of(torch.cat(self.allocated)), 1)
        if self._claims:
            places, owners = self.bridge.upload(np.array(self._claims).T.copy())
            pages = table.pages_of(torch.cat(self._step_slots).index_select(0, places))
            self.suspect(table.claim(pages, owners.int()))
        if self._grown:
            pages, owners = self.pages_of_runs(self._grown)
            self.suspect(table.claim(pages, owners.int()))
        self._drop_pending()

    def _drop_pending(self) -> None:
        self.allocated, self._claims, self._step_slots, self._grown = [], [], [], []
        self._step_slot_count = self._waited_steps = 0

    # Requests

    def take(
        self, seq: Seq, prefix: int, tokens: int, *, written: bool, awaits_prefix: bool = False
    ) -> SequenceState | None:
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
            self.authors.meet(serial, seq)
        state.allocated, state.written = tokens, tokens if written else prefix
        state.page_count = self._pages_in(tokens)
        state.awaited_pages = self._pages_in(prefix) if awaits_prefix else 0
        self.bind(state, self._pages_in(prefix) - state.awaited_pages)
        return state

    def decode(self, seqs: Sequence[Seq], lengths: Sequence[int]) -> Sequence[SequenceState]:
        """Each has slots for its length, the last of them new. Returns those that begin here."""
        size, count, first = self.spec.page_size, len(lengths), 1 % self.spec.page_size
        turning = [i for i, length in enumerate(lengths) if length % size == first]
        known = [(i, s) for i in turning if i < len(seqs) and (s := self.states.get(seqs[i]))]
        # Usually the only allocation since the last entry is this step's, a slot for each request.
        is_alone = len(self.allocated) == 1 and self.allocated[0].numel() == count
        if is_alone and len(known) == len(turning):
            self._claims += [(self._step_slot_count + i, state.serial) for i, state in known]
            self._step_slots.append(self.allocated.pop())
            self._step_slot_count += count
            for i, state in known:
                state.page_count = max(state.page_count, -(-lengths[i] // size))
        else:
            for i, state in known:
                self._grow(state, lengths[i])
            self.flush_pending()
        return self._begin_decoding(seqs)

    def grow(self, seqs: Sequence[Seq]) -> Sequence[SequenceState]:
        """The same where each may have any number of new slots."""
        for state in filter(None, map(self.states.get, seqs)):
            self._grow(state, state.seq.allocated_tokens)
        if self._grown or self._step_slots:
            self.flush_pending()
        return self._begin_decoding(seqs)

    def _grow(self, state: SequenceState, tokens: int) -> None:
        if (new := self._pages_in(tokens) - state.page_count) > 0:
            self._grown.append((self.place(state, state.page_count), state.serial, new))
            state.page_count += new

    def _begin_decoding(self, seqs: Sequence[Seq]) -> Sequence[SequenceState]:
        self._waited_steps += 1
        if self._waited_steps >= _MOST_WAITING_STEPS or self.violators or self.free_list_corrupt:
            self.flush_pending()
        if not (starting := self._not_decoding and self._not_decoding.intersection(seqs)):
            return ()
        self._not_decoding -= starting
        states = [self.states[seq] for seq in starting]
        for state in states:
            state.decoding = True
            if not state.reported:
                self.mark_violation(state, rules.starts_unwritten(state))
        return states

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

    # A request's pages

    def place(self, state: SequenceState, page_number: int) -> int:
        """Where the engine's table has the first slot of one of the request's pages."""
        return state.row * self._row_slots + page_number * self.spec.slots_per_page

    def pages_of_runs(self, runs: list[Run]) -> tuple[torch.Tensor, torch.Tensor]:
        """The pages, and the serial that goes with each."""
        columns, step = np.array(runs, dtype=np.int64).reshape(-1, 3).T, self.spec.slots_per_page
        counts = columns[2]
        columns[0] -= (counts.cumsum() - counts) * step
        listed = columns[:2].repeat(counts, axis=1)
        listed[0] += np.arange(0, listed.shape[1] * step, step)
        places, serials = self.bridge.upload(listed)
        return self.table.pages_of(self._slots.index_select(0, places)), serials

    def listed(self, state: SequenceState, first: int, end: int) -> torch.Tensor:
        """The request's pages, as the engine's table has them now."""
        step = self.spec.slots_per_page
        return self.table.pages_of(self.spec.slots[state.row, first * step : end * step : step])

    def held_pages(self, state: SequenceState) -> torch.Tensor:
        if state.binding is None:
            return self.listed(state, 0, 0)
        bound = state.binding.pages.long()
        if (end := state.awaited_pages + len(bound)) == state.page_count:
            return bound
        return torch.cat([bound, self.listed(state, end, state.page_count)])

    def bind(self, state: SequenceState, inherited: int) -> None:
        """The first `inherited` pages were there before, or came from the prefix cache."""
        table, pages = self.table, self.listed(state, state.awaited_pages, state.page_count)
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
        state.binding = Binding(pages.int(), entries.generation.clone(), self.bridge.mark())
        self.on_bind(state)
        if state.allocated >= state.seq.prompt_tokens:
            state.prefix_hashes = None

    def unbind_for_rebind(self, state: SequenceState) -> None:
        """A new binding would hide any page that the request has lost."""
        if binding := state.binding:
            self.check(rules.Holding(self.table.read(binding.pages), state, binding.generations))
        self.unbind(state)

    def unbind(self, state: SequenceState) -> torch.Tensor:
        """Let go of the pages, which others may then find cached."""
        self.flush_pending()
        pages = self.held_pages(state)
        state.binding = None
        self.table.add(READERS, pages, -1)
        self.sign(state, pages)
        if self.spec.has_prefix_cache:
            self.describe(state, pages)
        return pages

    def sign(self, state: SequenceState, pages: torch.Tensor) -> None:
        if len(pages) and not state.awaited_pages:
            owners = self.table.columns[OWNER].index_select(0, pages)
            self.authors.sign(state, pages, owners == state.serial)

    def readers_of(self, pages: Ids) -> dict[SequenceState, list[int]]:
        """Each with the places of those pages among its own. It waits for the device."""
        self.flush_pending()
        held = {state: self.held_pages(state).cpu().numpy() for state in self.states.values()}
        places = {s: np.flatnonzero(np.isin(own, pages)).tolist() for s, own in held.items()}
        return {state: found for state, found in places.items() if found}

    def describe(self, state: SequenceState, pages: torch.Tensor) -> None:
        """Enter what they hold, for those of the request's `held_pages` that are its own."""
        if state.awaited_pages or not len(pages):
            return
        size, entries = self.spec.page_size, self.table.read(pages)
        # A request that began with a gap never fills it.
        is_whole = state.decoding and state.written >= state.allocated
        written = state.seq.committed_tokens if is_whole else state.written
        if state.spoilt_from is not None:
            written = min(written, state.spoilt_from)
        filled = np.clip(written - np.arange(len(pages)) * size, 0, size).astype(np.int32)
        content = entries.cells.clone()
        content[:, WRITTEN] = self.bridge.upload(filled)
        content[:, PREFIX_HASH] = self._prefix_hashes(state, len(pages))
        content[:, IDENTITY] = state.identity
        own = (entries.owner == state.serial)[:, None]
        self.table.cells.index_copy_(0, pages, torch.where(own, content, entries.cells))

    def _prefix_hashes(self, state: SequenceState, pages: int) -> torch.Tensor:
        """Worked out once for the whole prompt, as each of its chunks needs them."""
        if state.decoding or state.prefix_hashes is None or len(state.prefix_hashes) < pages:
            seq = state.seq
            count = max(pages, self._pages_in(seq.prompt_tokens + seq.output_tokens))
            hashes = sequences.prefix_hashes(seq, count, self.spec.page_size)
            state.prefix_hashes = self.bridge.upload(hashes)
        return state.prefix_hashes[:pages]

    def _pages_in(self, tokens: int) -> int:
        return -(-tokens // self.spec.page_size)
