"""The ledger of one pool: ownership, seals and scrubbing, and what is found in them.

Tell it of each `allocated` and `freed` as it happens. A request gets its pages in a step of the
`Ledger`, or else is `reserved` and later `filled` by a transfer. Put `rebinding` and `rebound`
around whatever may swap its pages for equal ones.
"""

import collections
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kvwatch.core.findings import Kind
from kvwatch.core.messages import printable
from kvwatch.detectors.device import streams
from kvwatch.detectors.interface import GRACE_S, PageBytes, Pool, Seq, Sink, Violation
from kvwatch.detectors.ledger import rules
from kvwatch.detectors.ledger.diagnosis import Diagnosis
from kvwatch.detectors.ledger.ownership import Evidence, OwnershipTracker
from kvwatch.detectors.ledger.page_table import HELD
from kvwatch.detectors.ledger.seals import Seals
from kvwatch.detectors.ledger.sequences import SequenceState

_REPEAT_S = 60.0


@dataclass(frozen=True)
class _Flag:
    step: int
    is_set: streams.Pending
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
        # After an error an entry may be missing, so nothing more is concluded.
        self.is_broken = False
        self.wants_purge = False
        # While set, frees are those of failed requests, and the free list is repaired after them.
        self.is_containing = False
        self._pool = pool
        self._scrubbed = content if scrubs else None
        self._sink = sink
        self._clock = clock
        self._side_stream = streams.side_stream(device)
        self._flags = collections.deque[_Flag]()
        self._last_read: streams.Pending | None = None
        self._is_mapped = True
        self._owes_scrub = False

    # The allocator

    def allocated(self, slots: torch.Tensor) -> None:
        self.tracker.allocated.append(slots)

    def freed(self, page_ids: torch.Tensor) -> None:
        """Their content is void. A page that stays in a prefix cache is not freed."""
        pages = self.tracker.table.bounded(page_ids)
        if len(pages) and not self.is_containing:
            self.tracker.freed(pages)
            self._scrub(pages)

    def cleared(self) -> None:
        self.tracker.cleared()
        self._owes_scrub = not self._is_mapped
        self._scrub(None)

    def unmapping(self) -> None:
        """The engine is about to give the pool's memory back. Touching it then kills the GPU."""
        self._is_mapped = False
        self.offering()

    def mapped(self) -> None:
        self._is_mapped = True
        if self._owes_scrub:
            self._owes_scrub = False
            self._scrub(None)

    def offering(self) -> None:
        """RDMA follows no stream, so no page is offered while a scrub or last check is queued.

        The engine has just read the page ids back through that same stream, so this seldom waits.
        """
        if self._last_read:
            self._last_read.result()
            self._last_read = None

    def _scrub(self, pages: torch.Tensor | None) -> None:
        if self._is_mapped and self._scrubbed:
            self._scrubbed.zero(pages)
            self._note_read()

    def _note_read(self) -> None:
        self._last_read = self.tracker.bridge.fetch(self.tracker.table.cells[0, 0])

    # Requests

    def reserved(self, seq: Seq, cached: int, allocated: int) -> None:
        state = self.tracker.take(seq, cached, allocated, written=False)
        if state and self.seals:
            self.seals.adopted(state, cached // self._pool.spec.page_size)

    def filled(self, seq: Seq, missing_tokens: int = 0, *, is_settled: bool = True) -> None:
        """Its KV has been transferred or restored. Unless settled, some may still be landing."""
        if state := self._state(seq):
            state.written = state.allocated - missing_tokens
            state.reported = missing_tokens > 0  # by the handoff's receiver
            state.seal_after = 0 if is_settled else self._clock() + GRACE_S

    def verified(self, seq: Seq) -> None:
        """Its checksum has passed. It may now wait long for its first step."""
        if self.seals and (state := self._state(seq)):
            self.seals.verified(state)

    def rebinding(self, seq: Seq) -> None:
        if self._pool.spec.has_prefix_cache and (state := self._state(seq)):
            self.tracker.unbind_for_rebind(state)

    def rebound(self, seq: Seq) -> None:
        if (state := self._state(seq)) and state.binding is None:
            self.tracker.flush_pending()
            self.tracker.bind(state, state.page_count)

    def release(self, state: SequenceState) -> None:
        self.tracker.forget(state)
        pages = self.tracker.unbind(state)
        self.is_containing |= state.failed is not None
        if self.seals and not state.reported:
            self.seals.ending(state, pages)
            self._note_read()

    def previous_owner(self, seq: Seq, position: int) -> str | None:
        """Who last had the page at this position. For findings only, as it waits for the device."""
        if (state := self._state(seq)) is None:
            return None
        number = position // self._pool.spec.page_size
        previous = self.tracker.table.read(self.tracker.listed(state, number, number + 1)).previous
        return self._name(int(previous[0])) if len(previous) else None

    def fault_of(self, seq: Seq) -> Kind | None:
        """What a handoff's stamp must say. It does not wait."""
        if (state := self._state(seq)) is None:
            return None
        return state.failed or (state.violation.kind if state.violation else None)

    def fault_after_sending(self, seq: Seq) -> Kind | None:
        """The same for a transfer worker, which reads pages after the last step's flag."""
        if (state := self._state(seq)) is None or (binding := state.binding) is None:
            return self.fault_of(seq)
        table = self.tracker.table

        def holding() -> rules.Holding:
            return rules.Holding(table.read(binding.pages), state, binding.generations)

        if self._side_stream.submit(lambda _upload: rules.mask(holding()).any()).result():
            with torch.cuda.device_of(table.cells):  # type: ignore[no-untyped-call]
                violation = rules.judge(holding())
            # The binding is dropped before the engine frees anything of its own accord.
            if state.binding is binding and state.violation is None:
                state.violation = violation
        self.report(state)
        return self.fault_of(seq)

    def _state(self, seq: Seq) -> SequenceState | None:
        return None if self.is_broken else self.tracker.states.get(seq)

    # Steps

    def extend(self, seqs: Sequence[Seq], prefixes: Sequence[int], counts: Sequence[int]) -> None:
        tracker = self.tracker
        for seq, prefix, count in zip(seqs, prefixes, counts, strict=False):
            is_new = seq not in tracker.states
            state = tracker.take(seq, prefix, prefix + count, written=True)
            if is_new and state and self.seals:
                self.seals.adopted(state, prefix // self._pool.spec.page_size)
        has_newcomer = tracker.grow(list(seqs)[len(prefixes) :])
        if self.seals:
            self.seals.step(seqs, has_newcomer=has_newcomer)

    def decode(self, seqs: Sequence[Seq], lengths: Sequence[int]) -> None:
        has_newcomer = self.tracker.decode(seqs, lengths)
        if self.seals:
            self.seals.step(seqs, has_newcomer=has_newcomer)

    def submit_flags(self, step: int) -> None:
        tracker = self.tracker
        if tracker.evidence:
            evidence, tracker.evidence = tracker.evidence, []
            is_set = torch.cat([mask for mask, _ in evidence]).any()
            self._flags.append(_Flag(step, tracker.bridge.fetch(is_set), evidence))

    def collect_flags(self, step: int) -> None:
        flags, tracker = self._flags, self.tracker
        while flags and flags[0].step <= step:
            if not flags[0].is_set.result():
                flags.popleft()
                continue
            tracker.flush_pending()
            evidence = [item for flag in flags for item in flag.evidence] + tracker.evidence
            flags.clear()
            tracker.evidence = []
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

    def report(self, state: SequenceState, *, blocked: bool = True) -> None:
        if state.violation and not state.reported:
            state.reported = True
            blocked &= self._sink.mode.blocks
            self._report(state.violation, printable(state.seq.id), blocked=blocked)

    def _diagnose(self, evidence: list[Evidence]) -> None:
        diagnosis, sink = Diagnosis(self.tracker), self._sink
        diagnosis.run(evidence)
        for owner, ended, violation in diagnosis.overwritten:
            self.wants_purge = sink.mode.blocks
            if ended:
                self.tracker.mark_violation(ended, violation)
                self.report(ended, blocked=False)
            elif sink.is_due(Kind.LATE_WRITE.value, _REPEAT_S):  # each sweep finds it again
                self._report(violation, self._name(owner), blocked=False)
        for violation in diagnosis.double_frees[:1]:
            self._report(violation, None, blocked=False)
            self.tracker.free_list_corrupt = True
            if sink.mode.blocks:
                self._repair()

    def _repair(self) -> None:
        """Keep each page in the free list once, and none that a request reads."""
        table, listed = self.tracker.table, self._pool.free_pages()
        readers = Diagnosis(self.tracker).recount_readers().to(listed.device)
        kept = listed.new_tensor(list(dict.fromkeys(listed.tolist())))
        free = kept[readers[kept] == 0]
        self._pool.set_free_pages(free)
        # Their readers will free these, and that must not count as a second time.
        table.set_held(kept[readers[kept] > 0], 1)
        self.freed(free[table.columns[HELD][free] > 0])
        self.tracker.free_list_corrupt = False

    def _name(self, serial: int) -> str | None:
        name = self.tracker.names.get(serial)
        return None if name is None else printable(name)

    def _report(self, violation: Violation, request_id: str | None, *, blocked: bool) -> None:
        self._sink.report(
            violation.kind,
            violation.detail,
            request_id=request_id,
            previous_owner=self._name(violation.other),
            blocked=blocked,
            counts=violation.counts,
            pages=violation.pages,
        )
