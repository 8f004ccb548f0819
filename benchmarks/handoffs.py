"""The passes that a checksum adds on decode, and how often prefill hashes a page."""

import time
from types import SimpleNamespace
from unittest import mock

from benchmarks.measures import Row, at_most
from kvwatch.detectors.device.streams import InlineStream
from kvwatch.engine_hooks.sglang.transports import TRANSFERRING
from tests.unit.hooks.handoffs import Nodes, Transfer

_PASS_S, _PEERS = 0.01, 8


def added_passes(digest_s: float) -> int:
    """The real gate, on a stream whose work takes that long."""
    nodes = Nodes()
    transfer = Transfer(nodes).deliver()

    def submit(work: object) -> object:
        done, until = InlineStream().submit(work), time.perf_counter() + digest_s
        return SimpleNamespace(ready=lambda: time.perf_counter() >= until, result=done.result)

    nodes.stream.submit, passes = submit, 0
    while transfer.vote() == TRANSFERRING:
        passes += 1
        time.sleep(_PASS_S)
    return passes


def hashings(peers: int) -> float:
    """Of each page and of the state, for so many peers that all get the same."""
    nodes = Nodes(state="dsa")
    transfer, sender = Transfer(nodes).send(), nodes.sender._sender
    first = transfer.prefill_req.disagg_kv_sender._kvwatch
    outbound, stream = sender.begin(first.seq, first.prompt), nodes.prefill.buffers.stream
    stamp = sender.queued(outbound, 0, len(transfer.source))
    with mock.patch.object(stream, "submit", wraps=stream.submit) as submit:
        sent = set()
        for peer in ((f"decode-{number}", 0) for number in range(peers)):
            sender.sending(outbound, peer, transfer.source, 0)()
            sent.add(sender.as_sent(outbound, stamp, peer, [[5]], None))
    assert [(bool(stamp.kv), bool(stamp.state)) for stamp in sent] == [(True, True)]
    return submit.call_count / 2


def run() -> list[Row]:
    rows = []
    for digest_s, most in ((0.0001, 0), (0.003, 1), (0.04, 1)):
        found = added_passes(digest_s)
        measure = f"Added passes of {_PASS_S * 1e3:g} ms, if a digest takes {digest_s * 1e3:g} ms"
        rows.append(at_most(measure, [found], most))
    times = hashings(_PEERS)
    measure = f"Times that prefill hashes a page for {_PEERS} peers"
    return [*rows, Row(measure, f"{times:g}", "", "", "once", times == 1)]
