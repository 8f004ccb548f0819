"""Votes on each handoff just before decode's own reduce, and watches pages that it gives up.

The engine takes the minimum of all ranks' votes, so one rank's "failed" or "not yet" holds on
all of them without another collective. Its failure path emits no token and caches no page.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvwatch.core.messages import printable
from kvwatch.core.reports import PASSED, Check, Handoff, Total
from kvwatch.detectors.handoff import parts, rules
from kvwatch.detectors.handoff.receiver import CLIENT_ERROR, HandoffReceiver, Inbound
from kvwatch.detectors.handoff.verification import Destinations, VerificationResult
from kvwatch.detectors.interface import RankVote
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.sglang import requests, transports
from kvwatch.engine_hooks.sglang.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.sglang.metadata_rows import MetadataRows
from kvwatch.engine_hooks.sglang.record import record_of
from kvwatch.engine_hooks.sglang.transports import FAILED, SUCCESS, TRANSFERRING
from kvwatch.support.coverage import HOOK_ERROR

_UNSAFE_RELEASE_REPEAT_S = 1.0


@dataclass
class _Progress:
    """A request returns to the vote until the slowest rank is done with it."""

    inbound: Inbound | None = None
    result: VerificationResult | None = None
    vote: int = TRANSFERRING


def _peer(req: Any) -> str:
    return printable(f"{req.bootstrap_host}:{req.bootstrap_port}")


def _offered(receiver: Any) -> Destinations | None:
    found = getattr(receiver, "_kvwatch", None)
    return found if isinstance(found, Destinations) else None


@dataclass(eq=False)
class DecodeHooks:
    receiver: HandoffReceiver
    fakes: FakeTransfers
    reporter: Reporter
    end_ledger: Callable[[], None]
    # Of one stage of a pipeline, if every stage votes.
    stage_ranks: RankVote | None = None
    # By room, for the thread that hears from prefill.
    _offers: weakref.WeakValueDictionary[int, Destinations] = field(
        default_factory=weakref.WeakValueDictionary
    )
    _rows: MetadataRows | None = None

    def failed(self, hook: str) -> None:
        # A handoff may have passed that the ledger did not hear of.
        if hook in ("gate", "gate_stage"):
            self.end_ledger()

    def after_reserve(
        self,
        _slots: Any,
        _queue: Any,
        req: Any,
        prefix_indices: Any = None,
        prefix_len: int | None = None,
        total_prefix_len: int | None = None,
    ) -> None:
        record_of(req).reserved = range(
            total_prefix_len or prefix_len or 0, req.kv.kv_committed_len
        )
        if not requests.is_fake_transfer(req):
            self.fakes.pool_used = True

    def after_reserve_host(self, is_reserved: bool, _queue: Any, decode_req: Any) -> None:
        if is_reserved:
            record_of(decode_req.req).reserved = range(len(decode_req.req.origin_input_ids))

    def before_offer(
        self, receiver: Any, kv_indices: Any, aux_index: int, state_indices: Any = None, **more: Any
    ) -> None:
        offered = Destinations(kv_indices, state_indices, not transports.offers_device_pages(more))
        receiver._kvwatch = self._offers[receiver.bootstrap_room] = offered

    def before_hear_status(
        self, _manager: Any, *, bootstrap_room: int, status: int, prefill_rank: int, **more: Any
    ) -> None:
        offered = self._offers.get(bootstrap_room)
        if offered and status == SUCCESS and (part := parts.decode(more.get("failure_reason"))):
            offered.parts[prefill_rank] = part

    def before_offer_fake(
        self, receiver: Any, kv_indices: Any, aux_index: int, state_indices: Any = None, **more: Any
    ) -> None:
        if transports.offers_device_pages(more):
            self.fakes.offered(receiver, kv_indices, aux_index, state_indices)

    def after_gate(
        self, _result: Any, polls: list[int], decode_reqs: list[Any], metadata_buffers: Any
    ) -> None:
        for i, decode_req in enumerate(decode_reqs):
            if polls[i] == SUCCESS:
                vote = self._advance(decode_req, metadata_buffers)
                if self.receiver.may_block:
                    polls[i] = vote
            elif (record := record_of(decode_req.req)).open_receiver is not decode_req.kv_receiver:
                progress = getattr(decode_req, "_kvwatch_vote", None)
                # Another rank's failure ends it here too.
                if not (progress and progress.inbound) and _offered(decode_req.kv_receiver):
                    record.open_receiver = decode_req.kv_receiver

    def after_gate_stage(self, has_failed: dict[str, bool], scheduler: Any) -> None:
        """A pipeline's stages agree before the gate. Each gets a list of ids, and passes it on."""
        if not (self.stage_ranks and has_failed):
            return
        order, queue = (SUCCESS, TRANSFERRING, FAILED), scheduler.disagg_decode_transfer_queue
        waiting = {item.req.rid: item for item in queue.queue.items()}
        ids = [rid for rid, is_failed in has_failed.items() if not is_failed]
        votes = [0] * len(ids)
        try:
            for place, decode_req in enumerate(map(waiting.__getitem__, ids)):
                votes[place] = order.index(self._vote_of_stage(decode_req, scheduler))
        finally:
            for rid, vote in zip(ids, self.stage_ranks.combine(votes), strict=True):
                has_failed[rid] = order[vote] == FAILED
                if order[vote] == TRANSFERRING:
                    del has_failed[rid]

    def _vote_of_stage(self, decode_req: Any, scheduler: Any) -> int:
        """The transport is done, but the engine has not yet waited for staging or for the row."""
        staging = scheduler.disagg_decode_transfer_queue.staging_handler
        if staging and decode_req.kv_receiver.require_staging and not staging.is_done(decode_req):
            staging.advance_scatter(decode_req)
            return FAILED if staging.is_failed(decode_req) else TRANSFERRING
        metadata = scheduler.disagg_metadata_buffers
        has_row = metadata.bootstrap_room[decode_req.metadata_buffer_index, 0].item()
        is_here = has_row or requests.is_fake_transfer(decode_req.req)
        return self._advance(decode_req, metadata) if is_here else TRANSFERRING

    def _advance(self, decode_req: Any, metadata: Any) -> int:
        progress = getattr(decode_req, "_kvwatch_vote", None) or _Progress()
        decode_req._kvwatch_vote, record_of(decode_req.req).open_receiver = progress, None
        if progress.vote == TRANSFERRING:
            progress.vote = self._vote(decode_req, progress, metadata)
            if progress.vote != TRANSFERRING:
                offered = _offered(decode_req.kv_receiver)
                self.receiver.ended(record_of(decode_req.req), progress.result, offered)
        receiver = decode_req.kv_receiver
        if progress.vote != SUCCESS and self.receiver.may_block and _offered(receiver):
            record_of(decode_req.req).open_receiver, receiver._kvwatch_in_doubt = receiver, True
        return progress.vote

    def after_take_row(self, _result: Any, _queue: Any, decode_req: Any) -> None:
        """The first token is streamed before any step can fail the request, so it is put right."""
        req, record = decode_req.req, record_of(decode_req.req)
        token, record.first_token = record.first_token, None
        if token is not None and req.output_ids and req.output_ids[-1] != token:
            self.receiver.took_other_token(record)
            if self.receiver.blocks:
                req.output_ids[-1] = token

    def before_abort(self, scheduler: Any, recv_req: Any) -> None:
        """Counts the requests that a client or a proxy aborts while prefill may be writing."""
        for req in requests.receiving(scheduler) if requests.order_in(recv_req) is None else ():
            is_meant = recv_req.abort_all or req.rid.startswith(recv_req.rid)
            if is_meant and not (requests.is_fake_transfer(req) or record_of(req).is_aborted):
                record_of(req).is_aborted = True
                self.reporter.add(Total.MID_TRANSFER_ABORTS)

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        record, reporter = record_of(req), self.reporter
        receiver, record.open_receiver = record.open_receiver, None
        # Prefill said "done" and the gate did not pass it, so an acknowledgement proves nothing.
        is_in_doubt = getattr(receiver, "_kvwatch_in_doubt", False)
        if receiver is None or (not is_in_doubt and transports.is_acknowledged(receiver)):
            return
        offered = receiver._kvwatch
        if self.receiver.ledger and not offered.is_on_host:
            self.receiver.ledger.abandoned(record, offered.kv)
        if is_in_doubt or not receiver.abort_notified:
            return
        found = rules.unsafe_release(len(offered.kv))
        reporter.add(Total.UNSAFE_RELEASES)
        # With deferred release off every such abort is one, and preflight has said so once.
        if reporter.setup.deferred_release and reporter.is_due(
            found.kind.value, _UNSAFE_RELEASE_REPEAT_S
        ):
            named: dict[str, Any] = {"peer": _peer(req), "request_id": printable(record.id)}
            reporter.report(found.kind, found.detail, counts=found.counts, **named)

    def _vote(self, decode_req: Any, progress: _Progress, metadata: Any) -> int:
        """One request's error must not let the others through unchecked."""
        try:
            if requests.is_fake_transfer(decode_req.req):
                return self._vote_on_fake(decode_req)
            return self._vote_on_handoff(decode_req, progress, metadata)
        except Exception as error:
            self.reporter.hook_failed("gate", error)
            self.receiver.unchecked(HOOK_ERROR)
            return SUCCESS

    def _vote_on_fake(self, decode_req: Any) -> int:
        is_harmless = self.fakes.is_harmless(decode_req)
        outcome = PASSED if is_harmless else "not_zeroed"
        self.reporter.count_handoff(Handoff.FAKE, {Check.FAKE_TRANSFER: outcome})
        if is_harmless or not self.receiver.blocks:
            return SUCCESS
        self.reporter.add(Total.BLOCKED_REQUESTS)
        # The failure path reads this, and the oldest fake receiver lacks it.
        decode_req.kv_receiver.abort_notified = False
        return FAILED

    def _vote_on_handoff(self, decode_req: Any, progress: _Progress, metadata: Any) -> int:
        req, record = decode_req.req, record_of(decode_req.req)
        if record.prompt is None or record.reserved is None:
            self.receiver.unchecked("no_reservation")
            return SUCCESS
        progress.inbound = progress.inbound or self.receiver.begin(
            record,
            record.prompt,
            _peer(req),
            record.reserved,
            _offered(decode_req.kv_receiver),
            is_recomputed=decode_req.is_rebootstrap,
            senders=transports.senders(decode_req.kv_receiver),
        )
        row = metadata.bootstrap_room[decode_req.metadata_buffer_index].tolist()
        self._rows = self._rows or MetadataRows(metadata)
        received = self._rows.read(decode_req.metadata_buffer_index)
        result = progress.result = self.receiver.poll(progress.inbound, row, received)
        if result is None:
            return TRANSFERRING
        if result.outcomes.get(Check.METADATA) == PASSED and not decode_req.is_rebootstrap:
            record.first_token = None if result.is_provisional else received.first_token
        record.has_bad_handoff |= result.violation is not None
        if not self.receiver.fails(result):
            return SUCCESS
        decode_req.kv_receiver.kv_mgr.record_failure(req.bootstrap_room, CLIENT_ERROR)
        return FAILED
