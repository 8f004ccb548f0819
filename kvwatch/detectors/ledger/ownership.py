"""Enters the engine's allocations, frees and steps in the table. It never waits for the device."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from kvwatch.detectors.device import streams
from kvwatch.detectors.interface import Ids, Int64s, Pool, Seq, Violation
from kvwatch.detectors.ledger import rules, sequences
from kvwatch.detectors.ledger.authors import Authors
from kvwatch.detectors.ledger.page_ops import Flags, Leaving, Marks, PageOps, Run, Taking
from kvwatch.detectors.ledger.page_table import STRANGER, Entries, PageTable
from kvwatch.detectors.ledger.page_twins import PageTwins, spread
from kvwatch.detectors.ledger.sequences import Binding, SequenceState

_MOST_WAITING_STEPS = 32
# A mask on the device, or None for the step's flag. Then what to judge or call if that is set.
Evidence = tuple[torch.Tensor | None, rules.PageEvent | rules.SealCheck | Callable[[], None] | None]


class OwnershipTracker:
    def __init__(self, pool: Pool, bridge: streams.Bridge) -> None:
        self.pool = pool
        self.spec = spec = pool.spec
        self.table = PageTable(spec)
        self.bridge = bridge
        self.evidence: list[Evidence] = []
        self.states: dict[Seq, SequenceState] = {}
        # Those with a violation, until they are released.
        self.violators: set[Seq] = set()
        self.authors = Authors(spec)
        self.flags = Flags(bridge)
        self.ops = self._open_ops()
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
        self._step_slot_count = 0
        self._step_slots: list[torch.Tensor] = []
        # Places among those slots, and the owners of the pages that begin there.
        self._places: list[int] = []
        self._owners: list[int] = []
        # The same for places in the engine's table.
        self._grown: list[tuple[int, int]] = []
        # Pages that are cached already count as written by nobody known.
        self.table.set_held(torch.arange(1, spec.pages + 1, device=spec.slots.device), 1)
        self.table.set_held(pool.free_pages(), 0)

    def _open_ops(self) -> PageOps:
        given = (self.spec, self.table, self.authors.marks, self.flags)
        if not streams.has_kernels(self.table.cells.device):
            return PageTwins(*given)
        from kvwatch.detectors.ledger.page_kernels import PageKernels

        return PageKernels(*given, self.bridge)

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
        if (kept := self.ops.free(pages)) is not None:
            self.evidence.append((None, rules.Release(Entries(kept))))

    def cleared(self) -> None:
        self._drop_pending()
        for known in (self.states, self.violators, self._not_decoding):
            known.clear()
        self.free_list_corrupt = False
        self.table.free_all()

    def flush_pending(self) -> None:
        if not (self.allocated or self._step_slots or self._grown):
            return
        if self.allocated:
            self.ops.hold(_joined(self.allocated))
        if self._places:
            self._claim(_joined(self._step_slots), np.array([self._places, self._owners]))
        if self._grown:
            self._claim(self._slots, np.array([*zip(*self._grown, strict=True)]))
        self._drop_pending()

    def _claim(self, slots: torch.Tensor, claims: Int64s) -> None:
        if self.ops.claim(slots, claims):
            self.evidence.append((None, None))

    def _drop_pending(self) -> None:
        self.allocated, self._step_slots, self._grown = [], [], []
        self._places, self._owners = [], []
        self._step_slot_count = 0

    # Requests

    def take(
        self, seq: Seq, prefix: int, tokens: int, *, written: bool, awaits_prefix: bool = False
    ) -> SequenceState | None:
        """The request now has slots for `tokens`, of which those after `prefix` are new."""
        if (row := self.pool.row(seq)) is None or seq.exemption:
            return None
        self.flush_pending()
        is_new = seq not in self.states
        if state := self.states.get(seq):
            self.unbind(state, rebinds=True)
        else:
            identity, serial = sequences.identity_of(seq), next(self._serials)
            state = self.states[seq] = SequenceState(seq, serial, row, identity, seq.output_tokens)
            self._not_decoding.add(seq)
            self.authors.meet(serial, seq)
        state.allocated, state.written = tokens, tokens if written else prefix
        state.page_count = self._pages_in(tokens)
        state.awaited_pages = self._pages_in(prefix) if awaits_prefix else 0
        if prefix and is_new and self.spec.shares_at_once:
            self._describe_lenders(state, self._pages_in(prefix))
        self.bind(state, self._pages_in(prefix) - state.awaited_pages)
        return state

    def _describe_lenders(self, state: SequenceState, pages: int) -> None:
        """Only a hit pays for describing a running request's pages. The table is on the host."""
        hit = self.table.read(self.listed(state, 0, pages))
        if owners := set(hit.owner[hit.written < self.spec.page_size].tolist()) - {state.serial}:
            for lender in [other for other in self.states.values() if other.serial in owners]:
                self.enter(lender, describes=True)

    def decode(self, seqs: Sequence[Seq], lengths: Sequence[int]) -> Sequence[SequenceState]:
        """Each has slots for its length, the last of them new. Returns those that begin here."""
        size, count, first = self.spec.page_size, len(lengths), 1 % self.spec.page_size
        turning = [i for i, length in enumerate(lengths) if length % size == first]
        known = [(i, s) for i in turning if i < len(seqs) and (s := self.states.get(seqs[i]))]
        # Usually the only allocation since the last entry is this step's, a slot for each request.
        is_alone = len(self.allocated) == 1 and self.allocated[0].numel() == count
        if is_alone and len(known) == len(turning):
            for i, state in known:
                self._places.append(self._step_slot_count + i)
                self._owners.append(state.serial)
                state.page_count = max(state.page_count, -(-lengths[i] // size))
            self._step_slots.append(self.allocated.pop())
            self._step_slot_count += count
        else:
            for i, state in known:
                self._grow(state, lengths[i])
            self.flush_pending()
        return self._begin_decoding(seqs)

    def grow(self, seqs: Sequence[Seq]) -> Sequence[SequenceState]:
        """The same where each may have any number of new slots."""
        for state in filter(None, map(self.states.get, seqs)):
            self._grow(state, state.seq.allocated_tokens)
        self.flush_pending()
        return self._begin_decoding(seqs)

    def _grow(self, state: SequenceState, tokens: int) -> None:
        for page in range(state.page_count, self._pages_in(tokens)):
            self._grown.append((self.place(state, page), state.serial))
            state.page_count += 1

    def _begin_decoding(self, seqs: Sequence[Seq]) -> Sequence[SequenceState]:
        if len(self._step_slots) > _MOST_WAITING_STEPS or self.violators or self.free_list_corrupt:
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

    def pages_of_runs(self, runs: list[Run]) -> torch.Tensor:
        places = self.bridge.upload(spread(runs, self.spec.slots_per_page)[0])
        return self.table.pages_of(self._slots.index_select(0, places))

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
        first, hashes = state.awaited_pages, None
        if inherited and self.spec.has_prefix_cache:
            hashes = self._prefix_hashes(state, inherited)
        place, count = self.place(state, first), state.page_count - first
        taking = Taking(place, count, min(inherited, count), state.serial, state.identity, hashes)
        pages, generations, kept = self.ops.bind(taking)
        if kept is not None:
            hit = rules.PrefixHit(Entries(kept), state, hashes, self.spec.page_size)
            self.evidence.append((None, hit))
        state.binding = Binding(pages, generations, self.bridge.mark())
        self.on_bind(state)
        if state.allocated >= state.seq.prompt_tokens:
            state.prefix_hashes = None

    def unbind(self, state: SequenceState, *, rebinds: bool = False) -> torch.Tensor | None:
        """Let go of the pages, which others may then find cached. Returns them.

        A new binding would hide any page that the request has lost, so those are looked for now.
        """
        pages = self.enter(state, signs=True, describes=True, lets_go=True, checks=rebinds)
        state.binding = None
        return pages

    def enter(
        self,
        state: SequenceState,
        *,
        signs: bool = False,
        describes: bool = False,
        lets_go: bool = False,
        checks: bool = False,
    ) -> torch.Tensor | None:
        """Enter who wrote the pages that are its own, and for the prefix cache what they hold."""
        self.flush_pending()
        if (binding := state.binding) is None:
            return None
        first, hashes, written = state.awaited_pages, None, 0
        if describes and self.spec.has_prefix_cache and not first:
            hashes, written = self._prefix_hashes(state, state.page_count), state.sound_tokens()
        leaving = Leaving(
            bound=binding.pages,
            place=self.place(state, first + len(binding.pages)),
            count=state.page_count - first,
            serial=state.serial,
            lets_go=lets_go,
            generations=binding.generations if checks else None,
            marks=Authors.marks_of(state, self.spec.page_size) if signs and not first else Marks(),
            hashes=hashes,
            written=written,
            identity=state.identity,
        )
        pages, kept = self.ops.leave(leaving)
        if kept is not None:
            self.evidence.append((None, rules.Holding(Entries(kept), state, binding.generations)))
        return pages

    def readers_of(self, pages: Ids) -> dict[SequenceState, list[int]]:
        """Each with the places of those pages among its own. It waits for the device."""
        self.flush_pending()
        held = {state: self.held_pages(state).cpu().numpy() for state in self.states.values()}
        places = {s: np.flatnonzero(np.isin(own, pages)).tolist() for s, own in held.items()}
        return {state: found for state, found in places.items() if found}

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


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
