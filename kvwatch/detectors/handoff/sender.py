"""Prefill's half of a handoff: counts and hashes what goes out, and makes the stamp.

The scheduler calls `begin`, and `queued` with the last chunk. The transport's worker, which may
still trim a chunk, calls `sending` for each, and then `as_sent` for a stamp with a checksum.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from kvwatch.core.findings import Kind
from kvwatch.core.messages import printable
from kvwatch.core.reports import Total
from kvwatch.core.stamp import PromptId, Stamp, Unhashed
from kvwatch.detectors.device import checksum
from kvwatch.detectors.handoff.buffers import HandoffBuffers, StateIds
from kvwatch.detectors.handoff.parts import Part, Share, hash_part
from kvwatch.detectors.handoff.prompts import Prompt
from kvwatch.detectors.interface import Ids, Seq, Sink
from kvwatch.detectors.ledger.pool_ledger import PoolLedger
from kvwatch.detectors.ledger.sequences import Binding

# A decode rank, and the place there that the handoff is for. That is None after an abort.
Peer = tuple[str, Hashable]


@dataclass
class Outbound:
    seq: Seq
    prompt: Prompt
    prompt_id: PromptId
    # The sender's count of failures when this began. After another, a chunk may be uncounted.
    failures: int
    # As the scheduler counted.
    stamp: Stamp | None = None
    # Both by peer, as a reused id can redirect a transfer half-way.
    pages: collections.Counter[Peer] = field(default_factory=collections.Counter)
    totals: collections.Counter[Peer] = field(default_factory=collections.Counter)
    # The pages that the worker has taken, by the place of each chunk's first.
    chunks: dict[int, Ids] = field(default_factory=dict)
    # By the same: the request's binding as each was queued, and those not yet read to their end.
    bindings: dict[int, Binding] = field(default_factory=dict)
    unread: set[int] = field(default_factory=set)
    # Several peers get the same pages, which are hashed once.
    jobs: dict[Hashable, checksum.ChecksumJob] = field(default_factory=dict)
    # Its pages were released while some were unread, and whether it had been aborted by then.
    was_released: bool = False
    was_aborted: bool = False
    is_reported: bool = False


@dataclass(kw_only=True)
class HandoffSender:
    page_size: int
    input_limit: int
    auto_truncate: bool
    # Or why the bytes cannot be hashed.
    buffers: HandoffBuffers | Unhashed
    full: bool
    ledger: PoolLedger | None
    sink: Sink
    is_provisional: bool = False
    # The adapter raises it when it may have missed a call. No handoff under way is then measured.
    failures: int = 0

    def begin(self, seq: Seq, prompt: Prompt) -> Outbound:
        return Outbound(seq, prompt, prompt.identify(seq.prompt_tokens), self.failures)

    def queuing(self, outbound: Outbound, position: int) -> None:
        """For each chunk. The adapter takes it off `unread` once the worker is done with it."""
        outbound.unread.add(position)
        if self.ledger and (binding := self.ledger.binding_of(outbound.seq)):
            outbound.bindings[position] = binding

    def releasing(self, outbound: Outbound, *, is_aborted: bool) -> None:
        """Its pages are about to be freed. An abort tells the transport, which may still send."""
        if outbound.unread and not outbound.was_released:
            outbound.was_aborted, outbound.was_released = is_aborted, True

    def queued(self, outbound: Outbound, start: int, pages: int) -> Stamp:
        seq, prompt = outbound.seq, outbound.prompt
        at_limit = prompt.tokens >= self.input_limit
        truncates = at_limit and self.auto_truncate and not prompt.has_media
        outbound.stamp = Stamp(
            prompt=outbound.prompt_id,
            start=start,
            tokens=max(0, min(pages * self.page_size, seq.prompt_tokens - start)),
            pages=pages,
            unhashed=self.buffers if isinstance(self.buffers, Unhashed) else Unhashed.HOOK_ERROR,
            shared_id=prompt.shared_id,
            refused=prompt.rejected and (truncates or not at_limit),
            truncates=truncates,
            fault=self.ledger.fault_of(seq) if self.ledger else None,
            is_provisional=self.is_provisional,
        )
        self.sink.add(Total.STAMPED_HANDOFFS)
        return outbound.stamp

    def sending(
        self, outbound: Outbound, peer: Peer, pages: Ids, position: int
    ) -> Callable[[], None] | None:
        """The pages must be complete. Call the result once they are sent: it waits for the sum."""
        outbound.pages[peer] += len(pages)
        if isinstance(self.buffers, Unhashed) or peer[1] is None:
            return None
        job = self._job(self.buffers, outbound, [self.buffers.kv_span(pages, position)])
        return lambda: outbound.totals.update({peer: job.wait()})

    def as_sent(
        self, outbound: Outbound, stamp: Stamp, peer: Peer, state: StateIds, apart: Unhashed | None
    ) -> Stamp:
        """`apart` says why this peer's pages did not pass through `sending`, if they did not."""
        if outbound.failures != self.failures:
            return stamp
        buffers = None if isinstance(self.buffers, Unhashed) else self.buffers
        if buffers and apart is not Unhashed.UNSUPPORTED_PARALLELISM:
            stamp = dataclasses.replace(stamp, full=self.full)
            if spans := buffers.state_spans(state):
                total = self._job(buffers, outbound, spans).wait()
                hashed = checksum.finish(buffers.state_layout(spans), total)
                stamp = dataclasses.replace(stamp, state=hashed)
        stamp = dataclasses.replace(stamp, fault=stamp.fault or self._fault_after_sending(outbound))
        if apart:
            return dataclasses.replace(stamp, unhashed=apart)
        pages = outbound.pages[peer] + outbound.pages[peer[0], None]
        tokens = min(stamp.tokens, pages * self.page_size)
        stamp = dataclasses.replace(stamp, tokens=tokens, pages=pages)
        if buffers is None:
            return stamp
        kv = checksum.finish(buffers.kv_layout, outbound.totals[peer])
        return dataclasses.replace(stamp, kv=kv, unhashed=None)

    def parts(
        self, outbound: Outbound, shares: Sequence[Share], state: StateIds
    ) -> list[Part] | None:
        """In place of `as_sent`, for peers that get only a share of this rank's pages, or more."""
        if outbound.stamp is None or outbound.failures != self.failures:
            return None
        buffers = None if isinstance(self.buffers, Unhashed) else self.buffers
        stamp = dataclasses.replace(outbound.stamp, full=self.full)
        hashed = {s: hash_part(buffers, s, stamp, outbound.chunks, state) for s in set(shares)}
        fault = kind.value if (kind := stamp.fault or self._fault_after_sending(outbound)) else None
        return [dataclasses.replace(hashed[share], fault=fault) for share in shares]

    def _job(
        self, buffers: HandoffBuffers, outbound: Outbound, spans: Sequence[checksum.Span]
    ) -> checksum.ChecksumJob:
        key = tuple((s.digester, s.pages.tobytes(), s.places[:1].tobytes()) for s in spans)
        if key not in outbound.jobs:
            outbound.jobs[key] = buffers.checksum(spans, outbound.prompt_id, full=self.full)
        return outbound.jobs[key]

    def _fault_after_sending(self, outbound: Outbound) -> Kind | None:
        """Asked after the last read, and perhaps once for each peer."""
        if outbound.was_released and not outbound.was_aborted:
            if not outbound.is_reported:
                outbound.is_reported, seq = True, outbound.seq
                self.sink.report(
                    Kind.FOREIGN_PAGE,
                    "its pages were released before the transport had read them",
                    request_id=printable(seq.id),
                    tenant=seq.tenant,
                    counts={},
                    blocked=self.sink.blocks,
                )
            return Kind.FOREIGN_PAGE
        chunks, bindings = outbound.chunks, outbound.bindings
        sent = [(chunks[at], bindings[at]) for at in chunks if at in bindings]
        return self.ledger.fault_after_sending(outbound.seq, sent) if self.ledger else None


def aborted(outbound: Outbound, queued: Stamp, sent: Stamp) -> Stamp:
    """A stamp that shows a fault keeps it. Every other also says "refused, and nothing written".

    A reader that does not know `ABORTED` then fails the request too, and disables nothing.
    """
    is_sound = sent.tokens == queued.tokens and not (sent.fault or outbound.prompt.rejected)
    stamp = dataclasses.replace(sent, kv=None, state=None, unhashed=Unhashed.ABORTED)
    return dataclasses.replace(stamp, tokens=0, pages=0, refused=True) if is_sound else stamp
