"""Watches decode give up pages that prefill was writing to."""

from typing import Any

from kvwatch.core.reports import Total
from kvwatch.core.text import printable
from kvwatch.detectors import unsafe_release
from kvwatch.engine_hooks.compat import requests, transports
from kvwatch.engine_hooks.gate import VOTE_FAILED
from kvwatch.engine_hooks.reporter import Reporter

_REPEAT_S = 1.0


class Releases:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def aborting(self, scheduler: Any, abort: Any) -> None:
        """Counts the requests that a client or a proxy aborts while prefill may be writing."""
        if requests.order_in(abort) is not None:
            return
        for req in requests.receiving(scheduler):
            meant = abort.abort_all or req.rid.startswith(abort.rid)
            if (
                meant
                and not requests.is_fake_transfer(req)
                and not hasattr(req, "_kvwatch_aborted")
            ):
                req._kvwatch_aborted = True
                self._reporter.add(Total.MID_TRANSFER_ABORTS)

    def polled(self, polls: list[int], decode_reqs: list[Any]) -> None:
        """Takes the transport's own word, from before the gate has voted."""
        if VOTE_FAILED not in polls:
            return
        for poll, decode_req in zip(polls, decode_reqs, strict=True):
            offered = hasattr(decode_req.kv_receiver, "_kvwatch")
            if poll == VOTE_FAILED and offered and not hasattr(decode_req, "_kvwatch_inspection"):
                decode_req.req._kvwatch_cut_off = decode_req.kv_receiver

    def releasing(self, req: Any) -> None:
        if (receiver := vars(req).pop("_kvwatch_cut_off", None)) is None:
            return
        violation = unsafe_release.detect(
            aborted=receiver.abort_notified,
            acknowledged=transports.is_acknowledged(receiver),
            pages=len(receiver._kvwatch.kv),
        )
        if violation is None:
            return
        reporter = self._reporter
        reporter.add(Total.UNSAFE_RELEASES)
        # With deferred release off every such abort is one, and preflight has said so once.
        if reporter.setup.deferred_release and reporter.is_due(violation.kind.value, _REPEAT_S):
            reporter.report(
                violation.kind,
                violation.detail,
                peer=printable(f"{req.bootstrap_host}:{req.bootstrap_port}"),
                request_id=printable(req.rid),
                counts=violation.counts,
            )
