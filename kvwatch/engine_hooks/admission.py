"""Applies the mode and the latch inside the scheduler, on the same step for every rank.

Ranks that read the latch on their own would end requests on different steps and hang their
collectives. So only the leader reads it, and sends each change along with the requests.
"""

from collections.abc import Sequence
from typing import Any

from kvwatch.core.modes import Mode
from kvwatch.engine_hooks.compat import requests
from kvwatch.engine_hooks.latch import REFUSAL, LatchWatcher, Order
from kvwatch.engine_hooks.peers import Peers
from kvwatch.engine_hooks.probe_passes import ProbePasses, is_admitted
from kvwatch.engine_hooks.reporter import Reporter


class Admission:
    def __init__(self, watcher: LatchWatcher | None, peers: Peers, reporter: Reporter) -> None:
        """`watcher` is None on ranks that get their requests from another."""
        self._watcher = watcher
        self._peers = peers
        self._reporter = reporter
        self._sent: Order | None = None
        self._passes = ProbePasses(watcher) if watcher else None
        # How many orders have aborted all requests, and the scheduler that took the last.
        self._cuts = 0
        self._scheduler: Any = None

    def pulled(self, messages: list[Any] | None) -> None:
        if messages is None or self._watcher is None or self._passes is None:
            return
        # Only this hook may give orders, whatever a client can put in an abort of its own.
        for message in messages:
            requests.drop_order(message)
            self._passes.inspect(message)
        order = self._watcher.order
        if order is not self._sent:
            fields = {"mode": order.mode.value, "disabled": order.disabled}
            messages.insert(0, requests.carrier(fields, abort_all=order.disabled))
            self._sent = order

    def aborting(self, scheduler: Any, message: Any) -> None:
        if (order := requests.order_in(message)) is None:
            return
        self._reporter.mode = Mode(order["mode"])
        self._reporter.disabled = order["disabled"]
        self._reporter.publish_soon()
        if order["disabled"]:
            self._cuts, self._scheduler = self._cuts + 1, scheduler

    def streaming(self, reqs: Sequence[Any]) -> None:
        """Each queue ends an aborted request in its own way and time, some as a short 200."""
        for req in reqs if self._cuts else ():
            if req.finished_reason is not None and self._was_cut_off(req):
                req.finished_reason = requests.unavailable(REFUSAL)

    def sending_abort(self, abort: Any, req: Any) -> None:
        """The same for a request that leaves by a message of its own, and not in the stream."""
        if not self._was_cut_off(req):
            return
        scheduler = self._scheduler
        abort.finished_reason = requests.unavailable(REFUSAL).to_json()
        if requests.misses_aborts(scheduler):
            requests.stream_refusal(scheduler, req, REFUSAL)
        if requests.leaves_decode_waiting(scheduler, req):
            self._release_peer(scheduler, req)

    def _was_cut_off(self, req: Any) -> bool:
        return getattr(req, "_kvwatch_cuts", self._cuts) < self._cuts

    def refuses(self, scheduler: Any, req: Any, is_retracted: bool) -> bool:
        """A health check passes, as one that fails would have the engine restarted."""
        vars(req).setdefault("_kvwatch_cuts", self._cuts)
        if not self._reporter.disabled or is_retracted or req.is_retracted:
            return False
        if requests.is_health_check(req) or is_admitted(req):
            return False
        requests.refuse(scheduler, req, REFUSAL)
        self._release_peer(scheduler, req)
        return True

    def _release_peer(self, scheduler: Any, req: Any) -> None:
        try:
            # One rank's word is enough: the peer's own reduce spreads it.
            if self._watcher and (notify := requests.peer_notifier(scheduler, req, REFUSAL)):
                self._peers.release(notify)
        except Exception as error:  # the request is finished, and must not be queued after all
            self._reporter.hook_failed("peers", error)
