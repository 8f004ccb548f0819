"""The ledger of one pool: ownership, seals and scrubbing, and what is found in them.

Tell it of each `allocated` and `freed` as it happens. A request gets its pages in a step of the
`Ledger`, or else is `reserved` and later `filled` by a transfer. Put `rebinding` and `rebound`
around whatever may swap its pages for equal ones.
"""

import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kvwatch.core.findings import Exposure, Kind
from kvwatch.core.messages import printable
from kvwatch.detectors.device import streams
from kvwatch.detectors.interface import (
    GRACE_S,
    Due,
    Ids,
    PageBytes,
    Pool,
    Read,
    Seq,
    Sink,
    Violation,
)
from kvwatch.detectors.ledger import victims
from kvwatch.detectors.ledger.copies import Copies
from kvwatch.detectors.ledger.diagnosis import Diagnosis
from kvwatch.detectors.ledger.inputs import Inputs
from kvwatch.detectors.ledger.ownership import Evidence, OwnershipTracker
from kvwatch.detectors.ledger.page_table import HELD, OWNER, SEAL
from kvwatch.detectors.ledger.seals import Seals
from kvwatch.detectors.ledger.sending import Sending, Sent
from kvwatch.detectors.ledger.sequences import Binding, SequenceState
from kvwatch.detectors.ledger.state_pools import StatePool
from kvwatch.detectors.ledger.unacknowledged import Unacknowledged

_REPEAT_S = 60.0
_MOST_FAILED_AT_ONCE = 1024


@dataclass(frozen=True)
class _Flag:
    step: int
    # Whether any mask is set, and the place of the word that the kernels have written by then.
    is_set: streams.Pending
    place: int
    evidence: list[Evidence]


class PoolLedger:
    def __init__(
        self,
        pool: Pool,
        content: PageBytes | None,
        sink: Sink,
        *,
        sweep_pages: int,
        scrubs: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Seals need `content`, and `sweep_pages` to check again in each step."""
        device = pool.spec.slots.device
        self.tracker = tracker = OwnershipTracker(pool, streams.bridge_to(device))
        self.seals = (
            Seals(tracker, content, sweep_pages, clock) if content and sweep_pages else None
        )
        self.copies = Copies(tracker, self.seals, sink)
        self.state_pools: list[StatePool] = []
        # The adapter sets these where it can show what each forward pass is given.
        self.inputs: Inputs | None = None
        self.unacknowledged: Unacknowledged | None = None
        self._step_number = 0
        self._last_released: SequenceState | None = None
        # The serials of requests that a late write has failed. A sweep in flight may find it too.
        self._overwritten = collections.deque[int](maxlen=_MOST_FAILED_AT_ONCE)
        # After an error an entry may be missing, so nothing more is concluded.
        self.is_broken = False
        self.wants_purge = False
        # While set, frees are those of failed requests, and the free list is repaired after them.
        self.is_containing = False
        self._pool = pool
        self._scrubbed = content if scrubs else None
        self._sink = sink
        self._clock = clock
        self._sending = Sending(tracker)
        self.flags_in_flight = collections.deque[_Flag]()
        self._last_read: streams.Pending = streams.DONE
        self._is_mapped = True
        self._owes_scrub = False
        # Failed requests' own pages that their rows no longer listed, so that nobody frees them.
        self._unlisted: list[torch.Tensor] = []

    # The allocator

    def allocated(self, slots: torch.Tensor) -> None:
        self.tracker.allocated.append(slots)

    def freed(self, page_ids: torch.Tensor) -> None:
        """Their content is void. A page that stays in a prefix cache is not freed."""
        if len(page_ids) and not self.is_containing:
            self.tracker.freed(page_ids)
            if self._scrubbed:
                self._scrub(self.tracker.table.bounded(page_ids))

    def cleared(self) -> None:
        self.tracker.cleared()
        self.copies.cleared()
        self._unlisted.clear()
        self._owes_scrub = not self._is_mapped
        self._scrub(None)

    def unmapping(self) -> None:
        """The engine is about to give the pool's memory back. Touching it then kills the GPU."""
        self._is_mapped = False
        self.offering(None)

    def mapped(self) -> None:
        self._is_mapped = True
        if self._owes_scrub:
            self._owes_scrub = False
            self._scrub(None)

    def offering(self, seq: Seq | None) -> None:
        """RDMA follows no stream, so no page is offered while its scrub or last check is queued.

        Those came before the request's reservation. The engine has since read its page ids back
        through that same stream, so this does not wait.
        """
        state = self._state(seq) if seq else None
        (state.earlier_reads if state else self._last_read).result()

    def _scrub(self, pages: torch.Tensor | None) -> None:
        if self._is_mapped and self._scrubbed:
            self._scrubbed.zero(pages)
            self.tracker.authors.wipe(pages)
            self._note_read()

    def _note_read(self) -> None:
        self._last_read = self.tracker.bridge.mark()

    # Requests

    def reserved(self, seq: Seq, cached: int, allocated: int, *, is_loading: bool = False) -> None:
        """While its prefix `is_loading`, the engine's table has stale slots in that place."""
        state = self.tracker.take(seq, cached, allocated, written=False, awaits_prefix=is_loading)
        if state:
            state.is_copied = state.is_in_doubt = True
            state.earlier_reads = self._last_read
            self._took(state, cached, is_new=not is_loading, is_computed=False)

    def _took(self, state: SequenceState, cached: int, *, is_new: bool, is_computed: bool) -> None:
        if is_new and self.seals:
            self.seals.adopted(state, cached // self._pool.spec.page_size)
        for pool in self.state_pools:
            pool.took(state, cached, is_computed=is_computed)

    def prefix_loaded(self, seq: Seq) -> None:
        if (state := self._state(seq)) and (pages := state.awaited_pages):
            self.tracker.unbind(state, rebinds=True)
            state.awaited_pages = 0
            self.tracker.bind(state, state.page_count)
            if self.seals:
                self.seals.adopted(state, pages)

    def filled(
        self, seq: Seq, missing_tokens: int = 0, *, is_settled: bool = True, is_sound: bool = True
    ) -> None:
        """Its KV has been transferred or restored. Unless settled, some may still be landing."""
        if state := self._state(seq):
            state.written, state.is_in_doubt = state.allocated - missing_tokens, not is_sound
            state.reported = missing_tokens > 0  # by the handoff's receiver
            state.seal_after = 0 if is_settled else self._clock() + GRACE_S

    def restored(self, seq: Seq) -> None:
        """It is being `filled` from a copy on the host."""
        self.filled(seq)
        if state := self._state(seq):
            self.copies.restored(state)

    def offloading(self, seq: Seq) -> None:
        """Some of its pages are about to be copied to the host, though it goes on."""
        if state := self._state(seq):
            self.tracker.enter(state, describes=True)

    def verified(self, seq: Seq) -> None:
        """Its checksum has passed. It may now wait long for its first step."""
        if self.seals and (state := self._state(seq)):
            self.seals.verified(state)
            if self.unacknowledged:
                self.unacknowledged.verified(state, self._step_number)

    def abandoned(self, seq: Seq, offered: Ids) -> None:
        """It has just been released, and its transfer may still write to these pages."""
        if self.unacknowledged and not self.is_broken:
            last = self._last_released
            self.unacknowledged.add(offered, last.serial if last and last.seq is seq else 0)

    def accuse(self, seq: Seq, violation: Violation) -> bool:
        """For a fault that was found elsewhere. Returns whether the request's next step fails."""
        if state := self._state(seq):
            self.tracker.mark_violation(state, violation)
        return state is not None

    def rebinding(self, seq: Seq) -> None:
        if self._pool.spec.has_prefix_cache and (state := self._state(seq)):
            self.tracker.unbind(state, rebinds=True)

    def rebound(self, seq: Seq) -> None:
        if (state := self._state(seq)) and state.binding is None:
            self.tracker.flush_pending()
            self.tracker.bind(state, state.page_count)

    def fail(self, seq: Seq, kind: Kind) -> None:
        if (state := self.tracker.states.get(seq)) and state.failed is None:
            state.failed = kind
            if kind is Kind.LATE_WRITE:
                self._overwritten.append(state.serial)
            for host in self.copies.hosts:
                host.discard_work_of(state.serial)

    def release(self, state: SequenceState, *, may_resume: bool) -> None:
        for pool in self.state_pools:
            pool.release(state)
        if state.failed and state.spoilt_from is not None:
            own = (self.tracker.table.columns[OWNER] == state.serial).nonzero().flatten()
            listed = self.tracker.listed(state, 0, state.page_count)
            self._unlisted.append(own[~torch.isin(own, listed)])
        self.tracker.forget(state)
        self._last_released = state
        pages = self.tracker.unbind(state)
        self.is_containing |= state.failed is not None
        if self.seals and pages is not None and not state.reported:
            complete = self.seals.ending(state, pages)
            if may_resume:
                self.copies.keep(
                    state.seq, self.tracker.table.columns[SEAL].index_select(0, complete)
                )
            self._note_read()

    def exposure(self, seq: Seq, read: Read) -> Exposure:
        """For findings only, as it waits for the device."""
        return victims.exposure(self.tracker, self._state(seq), read)

    def binding_of(self, seq: Seq) -> Binding | None:
        return state.binding if (state := self._state(seq)) else None

    def fault_of(self, seq: Seq) -> Kind | None:
        """What a handoff's stamp must say. It does not wait."""
        if (state := self._state(seq)) is None:
            return None
        return state.failed or (state.violation.kind if state.violation else None)

    def fault_after_sending(self, seq: Seq, sent: Sequence[Sent] = ()) -> Kind | None:
        """The same for a transfer worker, which reads pages after the last step's flag."""
        if (state := self._state(seq)) and state.violation is None:
            self._sending.check(state, sent)
        if state:
            self.report(state, is_on_worker=True)
        return self.fault_of(seq)

    def _state(self, seq: Seq) -> SequenceState | None:
        return None if self.is_broken else self.tracker.states.get(seq)

    # Steps

    def extend(self, seqs: Sequence[Seq], prefixes: Sequence[int], counts: Sequence[int]) -> None:
        tracker = self.tracker
        for seq, prefix, count in zip(seqs, prefixes, counts, strict=False):
            is_new = seq not in tracker.states
            if state := tracker.take(seq, prefix, prefix + count, written=True):
                self._took(state, prefix, is_new=is_new, is_computed=True)
        if prefixes:
            self.copies.needed()
        self._step(seqs, tracker.grow(list(seqs)[len(prefixes) :]))

    def decode(self, seqs: Sequence[Seq], lengths: Sequence[int]) -> None:
        self._step(seqs, self.tracker.decode(seqs, lengths))

    def _step(self, seqs: Sequence[Seq], newcomers: Sequence[SequenceState]) -> None:
        for state in newcomers:
            self.copies.check_restored(state)
        for pool in self.state_pools:
            pool.step(seqs)
        if self.seals:
            self.seals.step(seqs, has_newcomer=bool(newcomers))

    def plan(self, step: int, rows: int, prefixes: Sequence[int], counts: Sequence[int]) -> None:
        self._step_number = step
        if self.unacknowledged and self.unacknowledged.offers:
            self.unacknowledged.before_pass(step)
        if self.inputs:
            self.inputs.plan(step, rows, prefixes, counts)

    def judge_pass(self, step: int, seqs: Sequence[Seq], due: Due) -> None:
        written = self.inputs.judge(step, seqs, due) if self.inputs else None
        if self.unacknowledged and self.unacknowledged.looks:
            self.unacknowledged.judge(step, written)

    def submit_flags(self, step: int) -> None:
        tracker = self.tracker
        if self.copies.in_flight:
            self.copies.step_begins(step)
        if tracker.evidence:
            evidence, tracker.evidence = tracker.evidence, []
            masks, bridge = [mask for mask, _ in evidence if mask is not None], tracker.bridge
            is_set = bridge.fetch(torch.cat(masks).any()) if masks else bridge.mark()
            self.flags_in_flight.append(_Flag(step, is_set, tracker.flags.close(), evidence))

    def collect_flags(self, step: int) -> None:
        flags, tracker = self.flags_in_flight, self.tracker
        is_flagged = self.copies.in_flight and self.copies.collect(step)
        while flags and flags[0].step <= step and not is_flagged:
            is_flagged = bool(flags[0].is_set.result() or tracker.flags.are_raised[flags[0].place])
            if not is_flagged:
                flags.popleft()
        if is_flagged:
            tracker.flush_pending()
            evidence = [item for flag in flags for item in flag.evidence] + tracker.evidence
            flags.clear()
            tracker.evidence = []
            tracker.flags.close()
            self._diagnose(evidence)

    def settle(self) -> None:
        """Once the failed requests' pages are back, drop the cache and repair the free list."""
        if not self.is_containing or self._pool.has_queued_frees():
            return
        try:
            self._pool.evict_cache()
        finally:
            self.is_containing = False
        if not self.is_broken:
            self._repair()
            for pool in self.state_pools:
                pool.repair()

    def report(
        self, state: SequenceState, *, blocked: bool = True, is_on_worker: bool = False
    ) -> None:
        if state.violation and not state.reported:
            state.reported = True
            blocked &= self._sink.blocks
            self._report(state.violation, state, blocked=blocked, is_on_worker=is_on_worker)

    def _diagnose(self, evidence: list[Evidence]) -> None:
        diagnosis, sink = Diagnosis(self.tracker), self._sink
        diagnosis.run(evidence)
        for owner, ended, violation in diagnosis.overwritten:
            self.wants_purge = sink.blocks
            if ended:
                self.tracker.mark_violation(ended, violation)
                self.report(ended, blocked=False)
            elif owner not in self._overwritten and sink.is_due(Kind.LATE_WRITE.value, _REPEAT_S):
                self._report(violation, owner, blocked=False)  # each sweep finds it again
        for violation in diagnosis.double_frees[:1]:
            self._report(dataclasses.replace(violation, read=None), 0, blocked=False)
            self.tracker.free_list_corrupt = True
            if sink.blocks:
                self._repair()

    def _repair(self) -> None:
        """Keep each page in the free list once, and none that a request reads."""
        table, listed = self.tracker.table, self._pool.free_pages()
        readers = Diagnosis(self.tracker).recount_readers().to(listed.device)
        while self._unlisted and not self.is_containing:
            listed = torch.cat([listed, self._unlisted.pop().to(listed)])
        kept = listed.new_tensor(list(dict.fromkeys(listed.tolist())))
        free = kept[readers[kept] == 0]
        self._pool.set_free_pages(free)
        # Their readers will free these, and that must not count as a second time.
        table.set_held(kept[readers[kept] > 0], 1)
        self.freed(free[table.columns[HELD][free] > 0])
        self.tracker.free_list_corrupt = False

    def _report(
        self,
        violation: Violation,
        reader: SequenceState | int,
        *,
        blocked: bool,
        is_on_worker: bool = False,
    ) -> None:
        """Takes the request, or its serial. Only the scheduler's thread may look for victims."""
        authors, exposure = self.tracker.authors, None
        state = None if isinstance(reader, int) else reader
        if violation.read and not is_on_worker:
            goes_on = violation.kind is Kind.FOREIGN_PAGE and not blocked
            exposure = victims.exposure(self.tracker, state, violation.read, goes_on=goes_on)
        self._sink.report(
            violation.kind,
            violation.detail,
            request_id=authors.name(reader)
            if isinstance(reader, int)
            else printable(reader.seq.id),
            tenant=state.seq.tenant if state else None,
            previous_owner=authors.name(violation.other) or victims.first_of(exposure),
            exposure=exposure,
            blocked=blocked,
            counts=violation.counts,
            pages=violation.pages,
        )
