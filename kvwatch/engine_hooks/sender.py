"""Prefill's half of a handoff: counts and hashes what goes out, and stamps the metadata row.

The scheduler stamps a count when it queues the last chunk. The transport's worker,
which may still trim a chunk, replaces that stamp with what it really handed over and a checksum.
"""

import dataclasses
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from kvwatch.core.reports import Total
from kvwatch.core.stamp import Checksum, PromptId, Stamp, Unhashed
from kvwatch.engine_hooks import checksum
from kvwatch.engine_hooks.arrivals import Arrival, arrival_of
from kvwatch.engine_hooks.compat import transports
from kvwatch.engine_hooks.ledger.warden import Warden
from kvwatch.engine_hooks.pool import Pool
from kvwatch.engine_hooks.reporter import Reporter


@dataclass
class _Delivery:
    """What one decode rank was sent."""

    pages: int = 0
    total: int = 0


@dataclass
class _Outbound:
    arrival: Arrival
    prompt: PromptId
    # Weak, because the request owns the engine's sender, which owns this.
    req: "weakref.ref[Any]"
    # The sender's count of failures when this began. After another, a delivery may be uncounted.
    failures: int
    stamp: Stamp | None = None
    # By session and metadata row: a reused room can redirect a transfer half-way. The row is None
    # for what was sent after an abort.
    deliveries: dict[tuple[str, int | None], _Delivery] = field(default_factory=dict)


class _Current(threading.local):
    """The handoff that this thread is working on. The transport's calls do not name it."""

    outbound: _Outbound | None = None
    chunk: Any = None
    job: tuple[_Delivery, checksum.Job] | None = None


@dataclass(frozen=True, kw_only=True)
class SenderSetup:
    # SGLang's `bootstrap_room` metadata buffer.
    rows: torch.Tensor
    page_size: int
    input_limit: int
    auto_truncate: bool
    # Whether the transport's worker is hooked, and each rank sends whole handoffs through it.
    follows_worker: bool
    # Exactly one of these two is set.
    pool: Pool | None
    unhashed: Unhashed | None
    full: bool
    warden: Warden | None = None


def _aborted(stamp: Stamp, *, is_sound: bool) -> Stamp:
    """A stamp that shows a fault keeps it. Any other also says "refused, and nothing written".

    A reader that does not know `ABORTED` then fails the request too, and disables nothing.
    """
    stamp = dataclasses.replace(stamp, kv=None, state=None, unhashed=Unhashed.ABORTED)
    return dataclasses.replace(stamp, tokens=0, pages=0, refused=True) if is_sound else stamp


class Sender:
    def __init__(self, setup: SenderSetup, reporter: Reporter) -> None:
        self._setup = setup
        self._reporter = reporter
        self._current = _Current()
        self._failures = 0

    def sender_created(self, req: Any) -> None:
        sender, arrival = getattr(req, "disagg_kv_sender", None), arrival_of(req)
        if sender is not None and arrival:
            prompt = arrival.prompt(req)
            sender._kvwatch = _Outbound(arrival, prompt, weakref.ref(req), self._failures)

    def chunk_prepared(self, sender: Any, is_last: bool) -> None:
        outbound = self._current.outbound = getattr(sender, "_kvwatch", None)
        if not (is_last and outbound and (req := outbound.req())):
            return
        setup, start, arrival = self._setup, req.disagg_decode_prefix_len, outbound.arrival
        tokens = min(sender.curr_idx * setup.page_size, len(req.origin_input_ids) - start)
        at_limit = arrival.tokens >= setup.input_limit
        truncates = at_limit and setup.auto_truncate and not arrival.has_media
        outbound.stamp = Stamp(
            prompt=outbound.prompt,
            start=start,
            tokens=max(tokens, 0),
            pages=sender.curr_idx,
            unhashed=setup.unhashed or Unhashed.HOOK_ERROR,
            shared_room=arrival.shared_room,
            refused=arrival.rejected and (truncates or not at_limit),
            truncates=truncates,
            fault=setup.warden.fault_of(req) if setup.warden else None,
        )
        self._write(sender.aux_index, sender.bootstrap_room, outbound.stamp)
        self._reporter.add(Total.STAMPED_HANDOFFS)

    def chunk_created(self, chunk: Any) -> None:
        if self._setup.follows_worker:
            chunk._kvwatch = self._current.outbound

    def chunk_taken(self, chunk: Any) -> None:
        self._current.chunk = chunk
        self._current.outbound = getattr(chunk, "_kvwatch", None)

    def pages_sending(self, manager: Any, session: str, source: Any, destination: Any) -> None:
        """The worker has waited for the forward pass, so the pages are complete."""
        current, pool = self._current, self._setup.pool
        current.job = None
        if (outbound := current.outbound) is None:
            return
        row = transports.destination_row(manager, current.chunk.room, session)
        delivery = outbound.deliveries.setdefault((session, row), _Delivery())
        pages = source[: len(destination)]
        delivery.pages += len(pages)
        if pool and row is not None:
            span = pool.kv_span(pages, current.chunk.index_slice.start)
            current.job = (
                delivery,
                pool.checksum([span], outbound.prompt, full=self._setup.full),
            )

    def pages_sent(self) -> None:
        if self._current.job:
            (delivery, job), self._current.job = self._current.job, None
            delivery.total += job.wait()

    def row_sending(self, manager: Any, session: str, row: int, destination_row: int) -> None:
        outbound = self._current.outbound
        if outbound is None or (stamp := outbound.stamp) is None:
            if self._setup.follows_worker:
                self._reporter.blind("the transport sent a handoff that the hooks did not follow")
            return
        room = self._current.chunk.room
        peers = list(manager.transfer_infos.get(room, {}).values())
        crowded = any(len(peers) > peer.required_dst_info_num for peer in peers)
        stamp = dataclasses.replace(stamp, shared_room=outbound.arrival.shared_room or crowded)
        # Written first, so that a failure below cannot leave another peer's checksum in the row.
        self._write(row, room, stamp)
        sent = stamp
        if outbound.failures == self._failures:
            sent = self._as_sent(outbound, stamp, manager, (session, destination_row))
        # Asked last: until the room is cleared, the pages that were read are the request's own.
        still_open = transports.destination_row(manager, room, session) == destination_row
        if not still_open or (session, None) in outbound.deliveries:
            is_sound = sent.tokens == stamp.tokens and not (sent.fault or outbound.arrival.rejected)
            sent = _aborted(sent, is_sound=is_sound)
        self._write(row, room, sent)

    def hook_failed(self) -> None:
        """Which handoff it was called for is not known, so none under way is measured."""
        self._failures += 1
        self._current.outbound = self._current.job = None

    def _as_sent(
        self, outbound: _Outbound, stamp: Stamp, manager: Any, peer: tuple[str, int]
    ) -> Stamp:
        setup, session = self._setup, peer[0]
        if setup.warden and (req := outbound.req()):
            fault = stamp.fault or setup.warden.fault_after_sending(req)
            stamp = dataclasses.replace(stamp, fault=fault)
        if not transports.sends_whole_pages(manager, session):
            return dataclasses.replace(stamp, unhashed=Unhashed.UNSUPPORTED_PARALLELISM)
        if setup.pool:
            state = self._state_checksum(setup.pool, stamp.prompt)
            stamp = dataclasses.replace(stamp, state=state, full=setup.full)
        if not transports.has_kv_buffers(manager):
            return dataclasses.replace(stamp, unhashed=Unhashed.NO_KV_BUFFERS)
        delivery = outbound.deliveries.get(peer, _Delivery())
        pages = delivery.pages + outbound.deliveries.get((session, None), _Delivery()).pages
        tokens = min(stamp.tokens, pages * setup.page_size)
        stamp = dataclasses.replace(stamp, tokens=tokens, pages=pages)
        if setup.pool is None:
            return stamp
        kv = checksum.finish(setup.pool.kv_layout, delivery.total)
        return dataclasses.replace(stamp, kv=kv, unhashed=None)

    def _state_checksum(self, pool: Pool, prompt: PromptId) -> Checksum | None:
        if not (spans := pool.state_spans(self._current.chunk.state_indices)):
            return None
        total = pool.checksum(spans, prompt, full=self._setup.full).wait()
        return checksum.finish(pool.state_layout(spans), total)

    def _write(self, row: int, room: int, stamp: Stamp) -> None:
        rows, words = self._setup.rows, stamp.encode(room)
        if rows.is_cpu:
            # Each torch call gives up the interpreter's lock, and must then wait for the scheduler.
            rows.numpy()[row, 1:] = words
            return
        with torch.inference_mode(), torch.cuda.device_of(rows):  # type: ignore[no-untyped-call]
            rows[row, 1:].copy_(torch.tensor(words, dtype=rows.dtype, device="cpu"))
