"""Stamps each handoff on prefill, and verifies it on decode before the scheduler hears of it."""

import collections
import copy
import dataclasses
import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvwatch.core.findings import Kind
from kvwatch.core.messages import printable
from kvwatch.core.reports import FAILED, PASSED, Check, Total
from kvwatch.core.stamp import Checksum, NoStamp, Stamp, Unhashed
from kvwatch.detectors.handoff import signed
from kvwatch.detectors.handoff.receiver import HandoffReceiver
from kvwatch.detectors.handoff.rules import Reservation
from kvwatch.detectors.handoff.signed import Digests, Received, Signed
from kvwatch.detectors.handoff.verification import VerificationResult
from kvwatch.detectors.interface import Int64s
from kvwatch.engine_hooks.runtime.hooks import Instead
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.vllm import nixl
from kvwatch.engine_hooks.vllm.ledger_hooks import LedgerHooks
from kvwatch.engine_hooks.vllm.record import RequestView
from kvwatch.engine_hooks.vllm.worker import Reply
from kvwatch.engine_hooks.vllm.workers import Asked, Workers, joined
from kvwatch.support.coverage import HOOK_ERROR, UNSUPPORTED_PARALLELISM

STAMP_DROPPED = "stamp_dropped"
_REMEMBERED_HANDOFFS = 65_536


def _digests(replies: list[Reply], place: int) -> Digests:
    """Every bit of a page reaches the top half of its digest."""
    return (joined(replies, place) >> 32).astype(np.uint32)


def _pages(scheduler: Any, request: Any, first: int, end: int) -> Int64s:
    """Those of the tokens from `first` to `end`."""
    (block_ids,), size = (
        scheduler.kv_cache_manager.get_block_ids(request.request_id),
        scheduler.block_size,
    )
    return np.array(block_ids[first // size : -(-end // size)], dtype=np.int64)


def _name(parameters: Any) -> int:
    return hash(ascii((parameters.get("remote_engine_id"), parameters.get("remote_request_id"))))


class SendHooks:
    def __init__(self, scheduler: Any, workers: Workers, reporter: Reporter, *, full: bool) -> None:
        self._key = secrets.token_bytes(32)
        self._scheduler, self._workers, self._reporter = scheduler, workers, reporter
        self._is_full = full
        # By id: the requests whose prompts are still being computed, and then their digests.
        self._computing: dict[str, Any] = {}
        self._hashed: dict[str, tuple[Asked, int]] = {}

    def offer_key(self) -> None:
        nixl.offer_key(self._scheduler.connector, self._key)

    def before_handshake(self, *args: Any) -> Instead:
        """An engine that wakes from sleep makes its handshake anew."""
        given = (self._scheduler.connector, self._key)
        return Instead(lambda renew: nixl.keeping_key(*given, lambda: renew(*args)))

    def after_schedule(self, scheduled: Any, *_: Any, **__: Any) -> None:
        for new in scheduled.scheduled_new_reqs if self._workers.runs(Check.CHECKSUM) else ():
            request = self._scheduler.requests[new.req_id]
            if (request.kv_transfer_params or {}).get("do_remote_decode"):
                self._computing[new.req_id] = request
                self._hashed.pop(new.req_id, None)

    def after_sample(self, *_: Any, **__: Any) -> None:
        """Right behind the pass that ends a prompt, so the digests come with its result."""
        done = [r for r in self._computing.values() if r.num_computed_tokens >= r.num_prompt_tokens]
        if not done:
            return
        spans = []
        for request in done:
            del self._computing[request.request_id]
            prompt = signed.prompt_id(RequestView(request), request.num_prompt_tokens)
            pages = _pages(self._scheduler, request, 0, prompt.tokens)
            spans.append((pages, None if self._is_full else prompt.crc))
        asked = self._workers.ask("sums", spans, [])
        self._hashed |= {request.request_id: (asked, at) for at, request in enumerate(done)}

    def after_hand_off(self, result: tuple[bool, Any], request: Any) -> None:
        """Decode fails a handoff without a stamp, so one is given whatever goes wrong here."""
        self._computing.pop(request.request_id, None)
        hashed, parameters = self._hashed.pop(request.request_id, None), result[1]
        if not (parameters and parameters.get("do_remote_prefill")):
            return
        view, stamp, digests = RequestView(request), signed.BLANK, signed.NO_DIGESTS
        try:
            stamp, digests = self._stamp(view, parameters, hashed)
            self._reporter.add(Total.STAMPED_HANDOFFS)
        finally:
            covered = nixl.signed_parameters(parameters)
            parameters[nixl.STAMP] = signed.sign(self._key, stamp, digests, view, covered)

    def _stamp(
        self, view: RequestView, parameters: Any, hashed: tuple[Asked, int] | None
    ) -> tuple[Stamp, Digests]:
        size, computed = self._scheduler.block_size, view.allocated_tokens
        prompt, pages = (
            signed.prompt_id(view, view.prompt_tokens),
            len(parameters["remote_block_ids"][0]),
        )
        stamp = Stamp(
            prompt=prompt,
            start=0,
            tokens=min(prompt.tokens, computed, pages * size),
            pages=pages,
            full=self._is_full,
            # It was asked for more tokens. Decode pairs blocks from the end, and so would be off.
            refused=pages > -(-prompt.tokens // size),
        )
        if hashed is None:
            reason = self._workers.state_of(Check.CHECKSUM).upper()
            unhashed = Unhashed.__members__.get(reason, Unhashed.HOOK_ERROR)
            return dataclasses.replace(stamp, unhashed=unhashed), signed.NO_DIGESTS
        digests = _digests(self._workers.replies(hashed[0]), hashed[1])
        if computed > prompt.tokens:  # its last page has been written to since
            digests = digests[: prompt.tokens // size]
        return dataclasses.replace(stamp, kv=Checksum(self._workers.layout, 0)), digests


@dataclass
class _Inbound:
    request: Any
    loaded: int
    # As they came with the request.
    stamp: Signed | None
    parameters: bytes
    engine_id: str
    peer: str
    name: int
    # Its digests are the array at this place of the replies, if it has any.
    array: int | None = None


class ReceiveHooks:
    """A load that has ended is kept from the scheduler for one step, while its pages are hashed."""

    def __init__(
        self, scheduler: Any, workers: Workers, ledger: LedgerHooks | None, reporter: Reporter
    ) -> None:
        self._scheduler, self._workers, self._reporter = scheduler, workers, reporter
        self._ledger = ledger
        self._receiver = HandoffReceiver(
            page_size=scheduler.block_size,
            buffers="remote",
            may_block=True,
            ledger=ledger.kv if ledger else None,
            sink=reporter,
        )
        self._loading: dict[str, _Inbound] = {}
        self._held: dict[str, _Inbound] = {}
        self._asked: Asked | None = None
        # For each handoff, whether its parameters have come more than once.
        self._is_repeated = collections.OrderedDict[int, bool]()
        # By peer: the key under which one of its stamps has come through.
        self._proven: dict[str, bytes] = {}
        # In the result at hand: those whose parameters are known to be prefill's own, and new.
        self._vouched: dict[str, _Inbound] = {}
        self._engine_found = False

    def before_arrive(self, request: Any, *_: Any, **__: Any) -> None:
        """Prefill lets its blocks go after any use, also one that loads nothing or is aborted."""
        if (given := request.kv_transfer_params or {}).get("do_remote_prefill"):
            self._is_repeated[_name(given)] = _name(given) in self._is_repeated
            if len(self._is_repeated) > _REMEMBERED_HANDOFFS:
                self._is_repeated.popitem(last=False)

    def after_reserve(self, _result: Any, request: Any, _blocks: Any, loaded: int) -> None:
        if not loaded:
            return
        given = request.kv_transfer_params
        self._loading[request.request_id] = _Inbound(
            request,
            loaded,
            signed.parse(given.get(nixl.STAMP)),
            nixl.signed_parameters(given),
            engine_id=str(given.get("remote_engine_id")),
            peer=printable(f"{given.get('remote_host')}:{given.get('remote_port')}"),
            name=_name(given),
        )

    def before_result(self, scheduled: Any, output: Any) -> Instead | None:
        """A held load must be given back whatever goes wrong, or its request would hang."""
        from vllm.v1.outputs import KVConnectorOutput

        transfers, self._vouched = output.kv_connector_output, {}
        if not (self._held or (transfers and transfers.finished_recving)):
            return None
        # An empty output is one object for all steps.
        output, transfers = copy.copy(output), copy.copy(transfers or KVConnectorOutput())
        released, failed = {*self._held}, set(transfers.failed_recving)
        try:
            failed |= self._conclude()
        except Exception as error:
            self._reporter.hook_failed("handoff", error)
            for _ in released:
                self._receiver.unchecked(HOOK_ERROR)
        try:
            self._hold(transfers)
        except Exception as error:
            self._reporter.hook_failed("handoff", error)
            self._held = {}
        transfers.finished_recving = {*(transfers.finished_recving or ()), *released} - {
            *self._held
        }
        transfers.failed_recving, output.kv_connector_output = failed, transfers
        return Instead(lambda update: update(scheduled, output))

    def _hold(self, transfers: Any) -> None:
        self._held = {}
        spans: list[tuple[Int64s, int | None]] = []
        for request_id in transfers.finished_recving or ():
            inbound = self._loading.pop(request_id, None)
            if (
                not inbound
                or inbound.request.is_finished()
                or request_id in transfers.failed_recving
            ):
                continue
            end = inbound.request.num_computed_tokens
            pages = _pages(self._scheduler, inbound.request, end - inbound.loaded, end)
            if transfers.invalid_block_ids and not transfers.invalid_block_ids.isdisjoint(
                pages.tolist()
            ):
                continue
            self._held[request_id] = inbound
            stamp = inbound.stamp.stamp if inbound.stamp else None
            if stamp and stamp.kv and stamp.kv.layout == self._workers.layout and self._hashes():
                inbound.array = len(spans)
                spans.append((pages, None if stamp.full else stamp.prompt.crc))
        if self._held:
            peers = [inbound.engine_id for inbound in self._held.values()]
            self._asked = self._workers.ask("sums", spans, peers)

    def _hashes(self) -> bool:
        return self._workers.runs(Check.CHECKSUM) and not self._workers.is_asleep

    def _conclude(self) -> set[str]:
        """Returns those that are to fail."""
        failed: set[str] = set()
        if not (self._held and self._asked):
            return failed
        replies = self._workers.replies(self._asked)
        for (request_id, inbound), key in zip(self._held.items(), replies[0].keys, strict=True):
            if inbound.request.is_finished():
                continue
            known = self._ledger.views.get(request_id) if self._ledger else None
            view = known or RequestView(inbound.request)
            result = self._verify(inbound, view, key, replies)
            self._receiver.conclude(result, view, inbound.peer)
            if self._receiver.fails(result):
                failed.add(request_id)
            elif result.stamp and not (result.violation or self._is_repeated.get(inbound.name)):
                self._vouched[request_id] = inbound
        return failed

    def _verify(
        self, inbound: _Inbound, view: RequestView, key: bytes | None, replies: list[Reply]
    ) -> VerificationResult:
        if key is None:
            return signed.unverified(NoStamp.ABSENT.value)
        if inbound.stamp is None and self._proven.get(inbound.engine_id) != key:
            # A router that passes on only the fields that it knows must not cause an outage.
            return signed.unverified(STAMP_DROPPED)
        if not (inbound.stamp and signed.is_genuine(inbound.stamp, key, view, inbound.parameters)):
            return signed.refused(inbound.stamp, view)
        self._proven[inbound.engine_id] = key
        reservation = Reservation(
            handoff_id=0,
            prompt=None,
            start=view.allocated_tokens - inbound.loaded,
            tokens=inbound.loaded,
            page_size=self._scheduler.block_size,
            shared_id=self._is_repeated.get(inbound.name, False),
        )
        received: Received | str = self._workers.state_of(Check.CHECKSUM)
        ranks = self._scheduler.parallel_config.tensor_parallel_size
        if inbound.request.kv_transfer_params.get("tp_size") != ranks:
            received = UNSUPPORTED_PARALLELISM
        elif self._workers.runs(Check.CHECKSUM):
            found = signed.NO_DIGESTS if inbound.array is None else _digests(replies, inbound.array)
            received = Received(self._workers.layout * (inbound.array is not None), found)
        return signed.verify(inbound.stamp, reservation, received)

    # vLLM's own checksum, whose failures it only logs

    def after_engine_checksum(self, result: tuple[Any, Any], *_: Any) -> None:
        self._engine_found = bool(result[0])

    def after_engine_verdict(self, has_passed: bool, request_id: str, *_: Any) -> None:
        """A caller can write what it expects, unless the stamp has vouched for that."""
        reporter, inbound = self._reporter, self._vouched.get(request_id)
        outcome = FAILED if self._engine_found else "engine_could_not_verify"
        if self._engine_found and not inbound:
            outcome = Kind.MISPAIRED_REQUEST.value
        reporter.count_checks({Check.ENGINE_CHECKSUM: PASSED if has_passed else outcome})
        if self._engine_found and inbound and inbound.stamp:
            reporter.report(
                Kind.CHECKSUM_MISMATCH,
                "vLLM's own checksum of the handoff failed",
                request_id=printable((view := RequestView(inbound.request)).id),
                tenant=view.tenant,
                peer=inbound.peer,
                prompt_key=reporter.prompt_key(inbound.stamp.stamp.prompt),
                blocked=True,
            )
