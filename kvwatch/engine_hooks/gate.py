"""Decode's half of a handoff: votes on each request just before the engine's own reduce.

The engine takes the minimum of all ranks' votes, so one rank's "failed" or "not yet" holds on
all of them without another collective. Its failure path emits no token and caches no page.
"""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvwatch.core.findings import Kind
from kvwatch.core.reports import PASSED, Check, Handoff, Total
from kvwatch.core.stamp import NoStamp
from kvwatch.core.text import printable
from kvwatch.detectors.evidence import Reservation, Violation
from kvwatch.engine_hooks.arrivals import arrival_of
from kvwatch.engine_hooks.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.inspection import (
    ABORTED,
    DEVICE_TIMEOUT,
    GRACE_S,
    Destinations,
    Inspection,
    Verdict,
)
from kvwatch.engine_hooks.ledger.warden import Warden
from kvwatch.engine_hooks.pool import Pool
from kvwatch.engine_hooks.reporter import Reporter

# SGLang's KVPoll values.
VOTE_FAILED, VOTE_TRANSFERRING, VOTE_SUCCESS = 0, 3, 4
# Reaches the client, so it says nothing of the cause.
CLIENT_ERROR = "the KV cache handoff could not be verified"
_MISPAIRED_REPEAT_S = 1.0
_MAX_PEERS = 4096


@dataclass(frozen=True, kw_only=True)
class GateSetup:
    page_size: int
    # The pool, or why its bytes cannot be hashed.
    pool: Pool | str
    # Pipeline stages agree on requests around the gate, so there a vote would split them.
    may_vote: bool
    is_fake: Callable[[Any], bool]
    warden: Warden | None = None


class Gate:
    def __init__(
        self,
        setup: GateSetup,
        fakes: FakeTransfers,
        reporter: Reporter,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._setup = setup
        self._fakes = fakes
        self._reporter = reporter
        self._clock = clock
        self._stamping_peers: set[str] = set()

    def reserved(self, req: Any, start: int) -> None:
        req._kvwatch_reserved = (start, req.kv.kv_committed_len - start)
        if not self._setup.is_fake(req):
            self._fakes.pool_used = True

    def offered(self, receiver: Any, page_ids: Any, state_indices: Any) -> None:
        receiver._kvwatch = Destinations(page_ids, state_indices)

    def vote(self, polls: list[int], decode_reqs: list[Any], metadata: Any) -> None:
        for i, decode_req in enumerate(decode_reqs):
            if polls[i] != VOTE_SUCCESS:
                continue
            # A request returns here until the slowest rank is done with it.
            vote = getattr(decode_req, "_kvwatch_vote", None)
            if vote is None:
                vote = self._guarded_vote(decode_req, metadata)
                if vote != VOTE_TRANSFERRING:
                    decode_req._kvwatch_vote = vote
                    self._tell_ledger(decode_req)
            if self._setup.may_vote:
                polls[i] = vote

    def _tell_ledger(self, decode_req: Any) -> None:
        verdict: Verdict | None = getattr(decode_req, "_kvwatch_verdict", None)
        if warden := self._setup.warden:
            settled = bool(verdict and verdict.outcomes.get(Check.CHECKSUM) == PASSED)
            warden.arrived(decode_req.req, _missing_tokens(verdict), settled=settled)
            if settled:
                warden.verified(decode_req.req)

    def _guarded_vote(self, decode_req: Any, metadata: Any) -> int:
        """One request's error must not let the others through unchecked."""
        try:
            if self._setup.is_fake(decode_req.req):
                return self._vote_on_fake(decode_req)
            return self._vote_on_handoff(decode_req, metadata)
        except Exception as error:
            self._reporter.hook_failed("gate", error)
            self._skip("hook_error")
            return VOTE_SUCCESS

    def _vote_on_fake(self, decode_req: Any) -> int:
        harmless = self._fakes.is_harmless(decode_req)
        outcome = PASSED if harmless else "not_zeroed"
        self._reporter.count_handoff(Handoff.FAKE, {Check.FAKE_TRANSFER: outcome})
        if harmless or not self._blocks:
            return VOTE_SUCCESS
        self._reporter.add(Total.BLOCKED_REQUESTS)
        # The failure path reads this, and the oldest fake receiver lacks it.
        decode_req.kv_receiver.abort_notified = False
        return VOTE_FAILED

    def _vote_on_handoff(self, decode_req: Any, metadata: Any) -> int:
        req, now = decode_req.req, self._clock()
        arrival, peer = arrival_of(req), printable(f"{req.bootstrap_host}:{req.bootstrap_port}")
        if arrival is None or not hasattr(req, "_kvwatch_reserved"):
            self._skip("no_reservation")
            return VOTE_SUCCESS
        inspection: Inspection | None = getattr(decode_req, "_kvwatch_inspection", None)
        if inspection is None:
            start, tokens = req._kvwatch_reserved
            reservation = Reservation(
                room=req.bootstrap_room,
                prompt=None if decode_req.is_rebootstrap else arrival.prompt(req),
                start=start,
                tokens=tokens,
                page_size=self._setup.page_size,
                begins_with=arrival.begins_with,
            )
            inspection = decode_req._kvwatch_inspection = Inspection(
                reservation,
                self._source(decode_req.kv_receiver),
                now,
                expects_stamp=peer in self._stamping_peers,
                grace_s=GRACE_S if self._setup.may_vote else 0,
            )
        if arrival.shared_room:
            inspection.reservation = dataclasses.replace(inspection.reservation, shared_room=True)

        row = metadata.bootstrap_room[decode_req.metadata_buffer_index].tolist()
        verdict = inspection.advance(row, now)
        if verdict is None:
            return VOTE_TRANSFERRING
        decode_req._kvwatch_verdict = verdict
        self._account(verdict, peer)
        if verdict.violation is None:
            return VOTE_SUCCESS
        req._kvwatch_violation = verdict.violation
        # An abort is everyday traffic, so it is a finding only where the request is served.
        if not (self._blocks and ABORTED in verdict.outcomes.values()):
            self._report(verdict.violation, verdict, req, peer)
        if not self._blocks:
            return VOTE_SUCCESS
        self._reporter.add(Total.BLOCKED_REQUESTS)
        decode_req.kv_receiver.kv_mgr.record_failure(req.bootstrap_room, CLIENT_ERROR)
        return VOTE_FAILED

    @property
    def _blocks(self) -> bool:
        return self._setup.may_vote and self._reporter.mode.blocks

    def _source(self, receiver: Any) -> tuple[Pool, Destinations] | str:
        if isinstance(self._setup.pool, str):
            return self._setup.pool
        destinations = getattr(receiver, "_kvwatch", None)
        return (self._setup.pool, destinations) if destinations else "no_destinations"

    def _skip(self, reason: str) -> None:
        outcomes = {Check.LENGTH: reason, Check.CHECKSUM: reason}
        self._reporter.count_handoff(Handoff.UNVERIFIED, outcomes)

    def _account(self, verdict: Verdict, peer: str) -> None:
        outcomes = verdict.outcomes
        if verdict.violation:
            result = Handoff.FAILED
        elif outcomes[Check.LENGTH] != PASSED:
            result = Handoff.UNVERIFIED
        else:
            result = Handoff.VERIFIED if {*outcomes.values()} == {PASSED} else Handoff.LENGTH_ONLY
        self._reporter.count_handoff(result, outcomes)
        if not (verdict.violation and verdict.violation.kind is Kind.MISPAIRED_REQUEST):
            for name, amount in verdict.counts.items():
                self._reporter.add(Total(name), amount)

        if verdict.stamp is None:
            self._stamping_peers.discard(peer)
        elif len(self._stamping_peers) < _MAX_PEERS:
            self._stamping_peers.add(peer)
        if DEVICE_TIMEOUT in outcomes.values():
            self._reporter.blind("the device did not return a checksum in time")
        if outcomes[Check.LENGTH] == NoStamp.TORN.value:
            self._reporter.blind("a prefill node's stamp stayed unreadable")

    def _report(self, violation: Violation, verdict: Verdict, req: Any, peer: str) -> None:
        mispaired = violation.kind is Kind.MISPAIRED_REQUEST
        if mispaired and not self._reporter.is_due(violation.kind.value, _MISPAIRED_REPEAT_S):
            return
        missing, warden, owner = _missing_tokens(verdict), self._setup.warden, None
        if missing and warden:
            owner = warden.previous_owner(req, req.kv.kv_committed_len - 1)
        self._reporter.report(
            violation.kind,
            violation.detail,
            peer=peer,
            request_id=printable(req.rid),
            prompt_key=self._reporter.prompt_key(
                verdict.stamp.prompt if verdict.stamp else req.rid
            ),
            blocked=self._blocks,
            counts=verdict.counts,
            previous_owner=owner,
            pages=violation.pages,
        )


def _missing_tokens(verdict: Verdict | None) -> int:
    """A caller's mispairing leaves none, or a later hit on its pages would trip the switch."""
    if not (verdict and verdict.violation and verdict.violation.kind is Kind.UNWRITTEN_PAGES):
        return 0
    return verdict.counts["reserved_tokens"] - verdict.counts["written_tokens"]
