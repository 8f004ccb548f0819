"""Ties the pools' ledgers to the scheduler's steps, and fails a request on every rank at once.

Call `extend`, `decode` or `speculate` before a forward pass is enqueued, `end_step` before its
result is used, and `settle` after that. Around a request's release call `handed_off`, `releasing`
and `settle`. Only `end_step` and `idle` may wait for the device. A stage of a pipeline takes
`end_step` apart: it calls `poll` after its pass, and `enact` with the votes of all stages.
"""

import time
import weakref
from collections.abc import Callable, Sequence

from kvwatch.core.findings import FAULTS, Kind
from kvwatch.core.reports import FAILED, PASSED, Check, Gauge
from kvwatch.detectors.interface import Due, RankVote, Seq, Sink
from kvwatch.detectors.ledger.pool_ledger import PoolLedger

# Reaches the client, so it says nothing of the cause.
CLIENT_ERROR = "the request's KV cache could not be verified"
_TIMED_STEPS = 64


def _vote_for(fault: Kind | None) -> int:
    return 1 + FAULTS.index(fault) if fault else 0


class Ledger:
    def __init__(
        self,
        pools: Sequence[PoolLedger],
        ranks: RankVote,
        sink: Sink,
        *,
        hands_off: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """A rank that `hands_off` fails a request through its stamp, so its transfer ends well."""
        self.pools = {pool.tracker.spec.name: pool for pool in pools}
        self.step = 0
        # Their output is to be withheld. The adapter takes them out as it does so.
        self.failed = weakref.WeakSet[Seq]()
        self.is_broken = False
        self._all = tuple(pools)
        self._ranks = ranks
        self._sink = sink
        self._hands_off = hands_off
        self._clock = clock
        self._timed_since: float | None = None
        self._delay_steps = max((p.seals.delay_steps for p in pools if p.seals), default=0)
        if self._delay_steps:
            sink.gauges[Gauge.LATE_WRITE_DELAY_STEPS.value] = self._delay_steps

    def give_up(self) -> None:
        """After a missed call nothing is concluded. Go on with those that vote, or ranks hang."""
        self.is_broken = True
        for pool in self._all:
            pool.is_broken = True

    def extend(self, seqs: Sequence[Seq], prefixes: Sequence[int], counts: Sequence[int]) -> None:
        """In a mixed batch, the requests beyond the last prefix decode."""
        for pool in self._all:
            pool.extend(seqs, prefixes, counts)
        self._begin_step(len(seqs), prefixes, counts)

    def decode(self, seqs: Sequence[Seq], allocated: Sequence[int]) -> None:
        """Each request has slots for so many tokens, the last of them new in this step."""
        for pool in self._all:
            pool.decode(seqs, allocated)
        self._begin_step(len(seqs), (), ())

    def speculate(self, seqs: Sequence[Seq]) -> None:
        """A decode step for which each request has got any number of new slots."""
        self.extend(seqs, (), ())

    def end_step(
        self, step: int, seqs: Sequence[Seq], due: Callable[[], Due] | None = None
    ) -> None:
        """`step` is what `self.step` was once the pass had begun. The inputs are held to `due`."""
        self.poll(step, seqs, self.enact, due)

    def poll(
        self,
        step: int,
        seqs: Sequence[Seq],
        then: Callable[[Sequence[Seq], Sequence[int]], None],
        due: Callable[[], Due] | None = None,
    ) -> None:
        """Gives `then` the group's vote on each request, and last on a purge, if any is cast.

        Whatever goes wrong, it votes. If another rank has died, this one's own votes still hold.
        """
        own = bytearray(len(seqs) + 1)
        votes: Sequence[int] = own
        try:
            for pool in () if self.is_broken else self._all:
                pool.collect_flags(step)
                if due and pool.inputs:
                    pool.judge_pass(step, seqs, due())
                if pool.tracker.violators or pool.wants_purge:
                    self._vote(pool, seqs, own)
        finally:
            try:
                votes = self._ranks.combine(own)
            finally:
                if votes.count(0) < len(votes):
                    then(seqs, votes)

    def enact(self, seqs: Sequence[Seq], votes: Sequence[int]) -> None:
        for pool in self._all:
            pool.is_containing |= bool(votes[-1])
        for seq, vote in zip(seqs, votes, strict=False):
            if vote:
                self._fail(seq, FAULTS[vote - 1])

    def idle(self) -> None:
        """With no step to carry them, flags are fetched here, before the engine's own audit."""
        self._timed_since = None
        for pool in self._all:
            if pool.tracker.evidence or pool.flags_in_flight or pool.copies.in_flight:
                pool.submit_flags(self.step)
                pool.collect_flags(self.step)

    def handed_off(self, seq: Seq, *, is_one_stage: bool = False) -> None:
        """Prefill's ranks vote once more as a request ends: its transfer outlasts its steps.

        One stage of a pipeline must not drop its cache alone, so it asks for that in the next step.
        """
        if self._hands_off:
            faults = [pool.fault_of(seq) for pool in self._all] if self._sink.blocks else []
            (vote,) = self._ranks.combine([max(map(_vote_for, faults), default=0)])
            if vote and is_one_stage:
                self._all[0].wants_purge = True
            elif vote:
                self._fail(seq, FAULTS[vote - 1])

    def releasing(self, seq: Seq, *, may_resume: bool = False) -> None:
        """The engine is about to free the request's pages, or cache them."""
        if self.is_broken:
            return
        held = [(pool, state) for pool in self._all if (state := pool.tracker.states.get(seq))]
        for pool, state in held:
            if self._hands_off:
                pool.report(state, blocked=state.failed is not None)
            pool.release(state, may_resume=may_resume)
        outcome = FAILED if any(state.reported for _, state in held) else PASSED
        if counted := outcome if held else seq.exemption:
            outcomes = {Check.OWNERSHIP: counted}
            if any(pool.inputs for pool in self._all):
                outcomes[Check.INPUTS] = next(
                    (s.unchecked for _, s in held if s.unchecked), counted
                )
            self._sink.count_checks(outcomes)

    def settle(self) -> None:
        for pool in self._all:
            pool.settle()

    def _begin_step(self, rows: int, prefixes: Sequence[int], counts: Sequence[int]) -> None:
        self.step += 1
        if self.step % _TIMED_STEPS == 0 and self._delay_steps:
            since, self._timed_since = self._timed_since, self._clock()
            if since is not None:
                delay_s = self._delay_steps * (self._timed_since - since) / _TIMED_STEPS
                self._sink.gauges[Gauge.LATE_WRITE_DELAY_SECONDS.value] = delay_s
        for pool in self._all:
            pool.plan(self.step, rows, prefixes, counts)
            pool.submit_flags(self.step)

    def _vote(self, pool: PoolLedger, seqs: Sequence[Seq], votes: bytearray) -> None:
        blocks = self._sink.blocks
        votes[-1] |= pool.wants_purge and blocks
        pool.wants_purge = False
        for place, seq in enumerate(seqs):
            # With overlap, a request that has ended runs one more step, which nobody reads.
            if seq in pool.tracker.violators and seq.is_running:
                state = pool.tracker.states[seq]
                pool.report(state)
                if blocks and state.violation and state.failed is None:
                    votes[place] = _vote_for(state.violation.kind)

    def _fail(self, seq: Seq, kind: Kind) -> None:
        self.failed.add(seq)
        for pool in self._all:
            pool.fail(seq, kind)
        if not self._hands_off:
            seq.fail(CLIENT_ERROR)
