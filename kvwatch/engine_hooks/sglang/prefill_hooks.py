"""Follows a handoff from prefill's scheduler to its transport's worker, and stamps its row."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch

from kvwatch.core.stamp import Stamp
from kvwatch.detectors.handoff.sender import HandoffSender, Outbound, aborted
from kvwatch.engine_hooks.runtime.hooks import Instead
from kvwatch.engine_hooks.sglang import requests, transports
from kvwatch.engine_hooks.sglang.metadata_rows import MetadataRows
from kvwatch.engine_hooks.sglang.record import record_of


class _Current(threading.local):
    """The handoff that this thread is working on. The transport's calls do not name it."""

    outbound: Outbound | None = None
    chunk: Any = None
    finish: Callable[[], None] | None = None
    # What each peer is to be told with the handoff's end, by its address.
    parts: dict[tuple[str, int], str] | None = None


class PrefillHooks:
    def __init__(self, sender: HandoffSender, metadata: Any, *, follows_worker: bool) -> None:
        """It `follows_worker` if that is hooked, and the hooks know how it shares a handoff out."""
        self._sender = sender
        # The spare columns beside each room's number carry the stamp.
        self._rows, self._metadata = metadata.bootstrap_room, MetadataRows(metadata)
        self._follows_worker = follows_worker
        self._current = _Current()

    def failed(self, hook: str) -> None:
        """Which handoff it was called for is not known."""
        if hook not in ("create_sender", "fill_row"):
            self._sender.failures += 1
            self._current.outbound = self._current.finish = None

    def after_create_sender(self, _result: Any, _queue: Any, req: Any, *_: Any, **__: Any) -> None:
        sender, record = getattr(req, "disagg_kv_sender", None), record_of(req)
        if sender is not None and record.prompt:
            sender._kvwatch = self._sender.begin(record, record.prompt)

    def before_fill_row(self, _buffers: Any, req: Any, *_: Any, **__: Any) -> None:
        self._metadata.clear(req.metadata_buffer_index)

    def after_fill_row(
        self, _result: Any, _buffers: Any, req: Any, first_output_id: int | None = None
    ) -> None:
        token = req.output_ids[0] if first_output_id is None else first_output_id
        self._metadata.bind(req.metadata_buffer_index, req.bootstrap_room or 0, int(token))

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        sender = getattr(req, "disagg_kv_sender", None)
        if (outbound := getattr(sender, "_kvwatch", None)) and outbound.unread:
            is_over = requests.is_aborted(req) or transports.has_ended(sender)
            self._sender.releasing(outbound, is_aborted=is_over)

    def after_prepare_chunk(self, prepared: Any, sender: Any, *_: Any, **__: Any) -> None:
        _pages, _positions, is_last, _skipped = prepared
        outbound = self._current.outbound = getattr(sender, "_kvwatch", None)
        if is_last and outbound and (req := outbound.seq.req()):
            stamp = self._sender.queued(outbound, req.disagg_decode_prefix_len, sender.curr_idx)
            self._write(sender.aux_index, sender.bootstrap_room, stamp)

    def after_queue_chunk(self, _result: Any, chunk: Any, *_: Any, **__: Any) -> None:
        if self._follows_worker:
            outbound = chunk._kvwatch = self._current.outbound
            if outbound:
                self._sender.queuing(outbound, chunk.index_slice.start)

    def before_take_chunk(self, _queue: Any) -> None:
        if (outbound := self._current.outbound) and self._current.chunk:
            outbound.unread.discard(self._current.chunk.index_slice.start)

    def after_take_chunk(self, chunk: Any, _queue: Any) -> None:
        self._current.chunk, self._current.outbound = chunk, getattr(chunk, "_kvwatch", None)
        if (outbound := self._current.outbound) and len(chunk.prefill_kv_indices):
            outbound.chunks[chunk.index_slice.start] = chunk.prefill_kv_indices
            outbound.unread.add(chunk.index_slice.start)  # a worker may put a chunk back

    def before_send_pages(self, manager: Any, *args: Any, **kwargs: Any) -> None:
        """The worker has waited for the forward pass, so the pages are complete."""
        session, source, destination = transports.pages_sent(manager, *args, **kwargs)
        current = self._current
        current.finish = None
        if (outbound := current.outbound) and not transports.why_apart(manager, session):
            peer = (session, transports.destination_row(manager, current.chunk.room, session))
            pages, position = source[: len(destination)], current.chunk.index_slice.start
            current.finish = self._sender.sending(outbound, peer, pages, position)

    def after_send_pages(self, *_: Any, **__: Any) -> None:
        finish, self._current.finish = self._current.finish, None
        if finish:
            finish()

    def before_send_row(self, manager: Any, *args: Any, **kwargs: Any) -> None:
        session, row, their_row = transports.row_sent(manager, *args, **kwargs)
        outbound, chunk = self._current.outbound, self._current.chunk
        if outbound is None or outbound.stamp is None:
            if self._follows_worker:
                self._sender.sink.blind(
                    "the transport sent a handoff that the hooks did not follow"
                )
            return
        peers = list(manager.transfer_infos.get(chunk.room, {}).values())
        is_crowded = any(len(peers) > peer.required_dst_info_num for peer in peers)
        is_shared = outbound.prompt.shared_id or is_crowded
        queued = dataclasses.replace(outbound.stamp, shared_id=is_shared)
        # Written first, so that a failure below cannot leave another peer's checksum in the row.
        self._write(row, chunk.room, queued)
        apart = transports.why_apart(manager, session)
        sent = self._sender.as_sent(
            outbound, queued, (session, their_row), chunk.state_indices, apart
        )
        # Asked last: until the room is cleared, the pages that were read are the request's own.
        is_open = transports.destination_row(manager, chunk.room, session) == their_row
        if not is_open or outbound.was_aborted or (session, None) in outbound.pages:
            sent = aborted(outbound, queued, sent)
        self._write(row, chunk.room, sent)

    def before_conclude(self, manager: Any, *, bootstrap_room: int, status: int, **_: Any) -> None:
        """The scheduler frees the pages as soon as this call has begun."""
        current, outbound = self._current, self._current.outbound
        current.parts = None
        if not (outbound and status == transports.SUCCESS and current.chunk.room == bootstrap_room):
            return
        if shares := transports.shares(manager, bootstrap_room):
            parts = self._sender.parts(outbound, [*shares.values()], current.chunk.state_indices)
            current.parts = {at: p.encode() for at, p in zip(shares, parts or (), strict=False)}

    def before_send_status(self, manager: Any, *, targets: Any, **message: Any) -> Instead | None:
        """A part rides in place of the reason for a failure, which a success leaves unread."""
        parts, self._current.parts = self._current.parts, None
        if not parts or message["status"] != transports.SUCCESS:
            return None

        def send(original: Callable[..., None]) -> None:
            for target in targets:
                original(
                    manager, targets=[target], **message | {"failure_reason": parts.get(target)}
                )

        return Instead(send)

    def _write(self, row: int, room: int, stamp: Stamp) -> None:
        rows, words = self._rows, stamp.encode(room)
        if rows.is_cpu:
            # Each torch call gives up the interpreter's lock, and must then wait for the scheduler.
            rows.numpy()[row, 1:] = words
            return
        with torch.inference_mode(), torch.cuda.device_of(rows):  # type: ignore[no-untyped-call]
            rows[row, 1:].copy_(torch.tensor(words, dtype=rows.dtype, device="cpu"))
