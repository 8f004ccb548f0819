"""The hooks of the latch and the handoff: each ties an engine function to the part that watches it.

Parameters keep SGLang's names, because the engine passes some of them by keyword.
"""

from typing import Any

from kvwatch.core import records
from kvwatch.engine_hooks import own_detectors, shutdown
from kvwatch.engine_hooks.compat import facts, transports
from kvwatch.engine_hooks.guard import HANDLED
from kvwatch.engine_hooks.rank import Rank
from kvwatch.engine_hooks.reporter import Reporter
from kvwatch.engine_hooks.settings import Settings

# Between them, these count and hash the pages that prefill sends.
_COUNTING = ("prepare_chunk", "queue_chunk", "take_chunk", "send_pages", "send_row")


class RankHooks:
    """A `before_` or `after_` method for each engine function that it watches."""

    def __init__(self, settings: Settings, reporter: Reporter, rank: Rank) -> None:
        self._settings = settings
        self._reporter = reporter
        self._rank = rank

    def failed(self, hook: str) -> None:
        if self._rank.sender and hook in _COUNTING:
            self._rank.sender.hook_failed()

    # Start and stop

    def after_start(self, _result: Any, scheduler: Any, *_: Any, **__: Any) -> None:
        self._rank.start(scheduler)

    def before_ready(self, scheduler: Any) -> None:
        if self._reporter.facts is None:  # `start` did not attach
            self._rank.start(scheduler)

    def after_describe(self, result: Any, *_: Any, **__: Any) -> None:
        """Puts the rank's report in `/server_info`, where `kvwatch check` finds it from afar."""
        if report := self._reporter.snapshot():
            result.internal_state["kvwatch"] = records.encode(report).decode()

    def before_shutdown(self, *_: Any, **__: Any) -> None:
        shutdown.announce(self._settings.folder, facts.engine_name())

    before_sigterm = before_shutdown

    # The latch

    def after_pull(self, messages: list[Any] | None, _receiver: Any) -> None:
        if self._rank.admission:
            self._rank.admission.pulled(messages)

    def before_abort(self, scheduler: Any, recv_req: Any) -> None:
        if self._rank.admission:
            self._rank.admission.aborting(scheduler, recv_req)
        if self._rank.releases:
            self._rank.releases.aborting(scheduler, recv_req)

    def before_admit(self, scheduler: Any, req: Any, is_retracted: bool = False) -> object:
        admission = self._rank.admission
        return HANDLED if admission and admission.refuses(scheduler, req, is_retracted) else None

    def before_stream(self, _streamer: Any, reqs: Any, *_: Any, **__: Any) -> None:
        if self._rank.admission:
            self._rank.admission.streaming(reqs)

    def before_send_abort(self, _sender: Any, output: Any, recv_obj: Any = None) -> None:
        if self._rank.admission:
            self._rank.admission.sending_abort(output, recv_obj)

    # Both roles

    def after_arrive(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        if self._rank.arrivals:
            self._rank.arrivals.created(req)

    def before_reject(self, req: Any, *_: Any, **__: Any) -> None:
        if self._rank.arrivals:
            self._rank.arrivals.rejecting(req)

    # Prefill

    def after_create_sender(self, _result: Any, _queue: Any, req: Any, *_: Any, **__: Any) -> None:
        if self._rank.sender:
            self._rank.sender.sender_created(req)

    def after_prepare_chunk(self, prepared: Any, sender: Any, *_: Any, **__: Any) -> None:
        if self._rank.sender:
            _pages, _positions, is_last, _skipped = prepared
            self._rank.sender.chunk_prepared(sender, is_last)

    def after_queue_chunk(self, _result: Any, chunk: Any, *_: Any, **__: Any) -> None:
        if self._rank.sender:
            self._rank.sender.chunk_created(chunk)

    def after_take_chunk(self, chunk: Any, _queue: Any) -> None:
        if self._rank.sender:
            self._rank.sender.chunk_taken(chunk)

    def before_send_pages(self, manager: Any, *args: Any, **kwargs: Any) -> None:
        if sender := self._rank.sender:
            sender.pages_sending(manager, *transports.pages_sent(manager, *args, **kwargs))

    def after_send_pages(self, *_: Any, **__: Any) -> None:
        if self._rank.sender:
            self._rank.sender.pages_sent()

    def before_send_row(self, manager: Any, *args: Any, **kwargs: Any) -> None:
        if sender := self._rank.sender:
            sender.row_sending(manager, *transports.row_sent(manager, *args, **kwargs))

    # Decode

    def after_reserve(
        self,
        _slots: Any,
        _queue: Any,
        req: Any,
        prefix_indices: Any = None,
        prefix_len: int | None = None,
        total_prefix_len: int | None = None,
    ) -> None:
        if self._rank.gate:
            self._rank.gate.reserved(req, total_prefix_len or prefix_len or 0)

    def before_offer(
        self,
        receiver: Any,
        kv_indices: Any,
        aux_index: int,
        state_indices: Any = None,
        **keywords: Any,
    ) -> None:
        if self._rank.gate and transports.offers_device_pages(keywords):
            self._rank.gate.offered(receiver, kv_indices, state_indices)

    def before_offer_fake(
        self,
        receiver: Any,
        kv_indices: Any,
        aux_index: int,
        state_indices: Any = None,
        **keywords: Any,
    ) -> None:
        if self._rank.fakes and transports.offers_device_pages(keywords):
            self._rank.fakes.offered(receiver, kv_indices, aux_index, state_indices)

    def after_gate(
        self, _result: Any, polls: list[int], decode_reqs: list[Any], metadata_buffers: Any
    ) -> None:
        if self._rank.gate and self._rank.releases:
            self._rank.releases.polled(polls, decode_reqs)
            self._rank.gate.vote(polls, decode_reqs, metadata_buffers)

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        if self._rank.releases:
            self._rank.releases.releasing(req)
        if self._rank.tripwire:
            self._rank.tripwire.ended(req)

    # The engine's own detectors

    def before_engine_checksum(self, _scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
        own_detectors.checksum_failed(self._reporter, req, self._settings.assumed_version)

    def before_engine_canary(self, *_: Any, **__: Any) -> None:
        own_detectors.canary_failed(self._reporter)
