"""Applies the mode and the latch inside the scheduler, on the same step for every rank.

Ranks that read the latch on their own would end requests on different steps and hang their
collectives. So only the leader reads it, and sends each change along with the requests.
"""

from collections.abc import Sequence
from typing import Any

from kvwatch.core.control import Mode
from kvwatch.engine_hooks.runtime import request_ids
from kvwatch.engine_hooks.runtime.control_watcher import (
    REFUSAL,
    ControlWatcher,
    ModelControl,
    ProbeAuth,
)
from kvwatch.engine_hooks.runtime.hooks import HANDLED
from kvwatch.engine_hooks.runtime.peer_abort import PeerAborter
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.sglang import requests
from kvwatch.engine_hooks.sglang.record import record_of

# The leader's word on a probe reaches the other ranks in a field that is copied to the request.
ADMITTED = "kvwatch-admitted"


class AdmissionHooks:
    def __init__(
        self,
        watcher: ControlWatcher | None,
        peers: PeerAborter,
        reporter: Reporter,
        *,
        is_stage: bool = False,
    ) -> None:
        """`watcher` is None on ranks that get their requests from another."""
        self._watcher = watcher
        self._peers = peers
        # One rank's word is enough, as the peer's own reduce spreads it, but not between stages.
        self._tells_peer = is_stage or watcher is not None
        self._reporter = reporter
        self._sent: ModelControl | None = None
        self._auth = ProbeAuth(watcher) if watcher else None
        # How many orders have aborted all requests, and the scheduler that took the last.
        self._cuts = 0
        self._scheduler: Any = None

    def after_pull(self, messages: list[Any] | None, _receiver: Any) -> None:
        if messages is None or self._watcher is None or self._auth is None:
            return
        # Only this hook may give orders, whatever a client can put in an abort of its own.
        for message in messages:
            requests.drop_order(message)
            batch = getattr(message, "batch", None)
            for req in batch if isinstance(batch, list) else [message]:
                rid, _ = request_ids.split(str(getattr(req, "rid", "")))
                if self._auth.take(rid, getattr(req, "input_ids", None)):
                    req.routing_key = ADMITTED
                elif getattr(req, "routing_key", None) == ADMITTED:  # a client's own claim
                    req.routing_key = None
        order = self._watcher.control
        if order is not self._sent:
            fields = {"mode": order.mode.value, "disabled": order.disabled}
            messages.insert(0, requests.carrier(fields, abort_all=order.disabled))
            self._sent = order

    def before_abort(self, scheduler: Any, recv_req: Any) -> None:
        if (order := requests.order_in(recv_req)) is None:
            return
        self._reporter.mode = Mode(order["mode"])
        self._reporter.disabled = order["disabled"]
        self._reporter.publish_soon()
        if order["disabled"]:
            self._cuts, self._scheduler = self._cuts + 1, scheduler

    def before_stream(self, _streamer: Any, reqs: Sequence[Any], *_: Any, **__: Any) -> None:
        """Each queue ends an aborted request in its own way and time, some as a short 200."""
        for req in reqs if self._cuts else ():
            if req.finished_reason is not None and self._was_cut_off(req):
                req.finished_reason = requests.unavailable(REFUSAL)

    def before_send_abort(self, _sender: Any, output: Any, recv_obj: Any = None) -> None:
        """The same for a request that leaves by a message of its own, and not in the stream."""
        scheduler, req = self._scheduler, recv_obj
        if not self._was_cut_off(req):
            return
        output.finished_reason = requests.unavailable(REFUSAL).to_json()
        if requests.misses_aborts(scheduler):
            requests.stream_refusal(scheduler, req, REFUSAL)
        if requests.leaves_decode_waiting(scheduler, req):
            self._release_peer(scheduler, req)

    def _was_cut_off(self, req: Any) -> bool:
        cuts = getattr(getattr(req, "_kvwatch", None), "cuts", None)  # it may be no request
        return cuts is not None and cuts < self._cuts

    def before_admit(self, scheduler: Any, req: Any, is_retracted: bool = False) -> object:
        """A health check passes, as one that fails would have the engine restarted."""
        if (record := record_of(req)).cuts is None:
            record.cuts = self._cuts
        if not self._reporter.disabled or is_retracted or req.is_retracted:
            return None
        if requests.is_health_check(req) or getattr(req, "routing_key", None) == ADMITTED:
            return None
        requests.refuse(scheduler, req, REFUSAL)
        self._release_peer(scheduler, req)
        return HANDLED

    def _release_peer(self, scheduler: Any, req: Any) -> None:
        try:
            if self._tells_peer and (notify := requests.peer_notifier(scheduler, req, REFUSAL)):
                self._peers.release(notify)
        except Exception as error:  # the request is finished, and must not be queued after all
            self._reporter.hook_failed("peers", error)
