"""Tells the ledger what the allocator, the prefix cache and the scheduler do."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvwatch.detectors.ledger.ledger import CLIENT_ERROR, Ledger
from kvwatch.engine_hooks.sglang import memory, requests
from kvwatch.engine_hooks.sglang.input_hooks import due
from kvwatch.engine_hooks.sglang.record import RequestView, Views, record_of

# Among the tensors that a pipeline's stages pass on: the votes by request id, and on a purge.
_VOTES = "__kvwatch_votes__"


class _Part:
    def __init__(self, scheduler: Any, ledger: Ledger, end_ledger: Callable[[], None]) -> None:
        self._ledger = ledger
        self._kv = ledger.pools[memory.KV]
        self._end_ledger = end_ledger
        self._speculates = not scheduler.spec_algorithm.is_none()
        self._is_one_stage = memory.is_pipelined(scheduler)

    def failed(self, _hook: str) -> None:
        self._end_ledger()


def _computes(batch: Any) -> bool:
    """A prebuilt batch computes nothing, and to count it as a write would hide the leak."""
    return bool(batch.forward_mode.is_decode() or batch.forward_mode.is_extend())


class LedgerHooks(_Part):
    """These stop after an error, when the ledger's entries may be wrong."""

    @functools.cached_property
    def _unoffered(self) -> weakref.WeakValueDictionary[int, RequestView]:
        """The requests that have their pages, by room."""
        return weakref.WeakValueDictionary()

    def after_arrive(self, _result: Any, req: Any, *_: Any, **given: Any) -> None:
        """From its constructor's arguments, before the engine can drop or merge any part."""
        record = record_of(req)
        key = (given.get("extra_key") or "") + record.key_suffix
        record.identity = (
            given.get("cache_salt") or None,
            key or None,
            given.get("lora_id") or None,
        )

    def after_allocate(self, slots: Any, *_: Any, **__: Any) -> None:
        if slots is not None:
            self._kv.allocated(slots)

    def before_free(self, allocator: Any, *page_ids: Any, **named: Any) -> None:
        if memory.really_frees(allocator):
            parts = [*page_ids, *named.values()]
            self._kv.freed(parts[0] if len(parts) == 1 else torch.cat(parts))

    def after_clear(self, _result: Any, allocator: Any) -> None:
        if allocator.size // allocator.page_size != self._kv.tracker.spec.pages:
            raise ValueError("the pool has changed its size")
        self._kv.cleared()

    def before_cache(self, _tree: Any, req: Any, *_: Any, **__: Any) -> None:
        self._kv.rebinding(record_of(req))

    def after_cache(self, _result: Any, _tree: Any, req: Any, *_: Any, **__: Any) -> None:
        self._kv.rebound(record_of(req))

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        self._ledger.releasing(record_of(req), may_resume=not req.finished())

    def after_reserve(
        self,
        _slots: Any,
        _queue: Any,
        req: Any,
        prefix_indices: Any = None,
        prefix_len: int | None = None,
        total_prefix_len: int | None = None,
    ) -> None:
        """HiCache loads what lies between the two lengths."""
        on_device, cached = prefix_len or 0, total_prefix_len or prefix_len or 0
        tokens = req.kv.kv_committed_len
        self._kv.reserved(record_of(req), cached, tokens, is_loading=cached > on_device)
        self._unoffered[req.bootstrap_room] = record_of(req)

    def before_offer(self, receiver: Any, *_: Any, **__: Any) -> None:
        self._kv.offering(self._unoffered.pop(receiver.bootstrap_room, None))

    def after_restore(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        self._kv.restored(record_of(req))

    after_start_restore = after_restore

    def before_launch(self, _scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
        if not self._is_one_stage:
            self._launch(batch)

    def before_launch_stage(self, _scheduler: Any, _id: int, batch: Any, *_: Any) -> None:
        """Inside this call the forward stream is current, which the table is never changed from."""
        self._launch(batch)

    def _launch(self, batch: Any) -> None:
        seqs = Views(batch.reqs)
        if batch.forward_mode.is_decode():
            if self._speculates:  # the batch's lengths lag behind the accepted drafts
                self._ledger.speculate(seqs)
            else:
                self._ledger.decode(seqs, batch.seq_lens_cpu.tolist())
        elif batch.forward_mode.is_extend():
            prefilling = len(seqs) - len(batch.decoding_reqs or ())
            self._ledger.extend(seqs, batch.prefix_lens[:prefilling], batch.extend_lens)

    def after_launch(self, result: Any, *_: Any, **__: Any) -> None:
        result._kvwatch = self._ledger.step

    def before_idle(self, *_: Any, **__: Any) -> None:
        self._ledger.idle()


class VoteHooks(_Part):
    """These go on after an error, or the other ranks would wait for this one."""

    def before_result(self, _scheduler: Any, batch: Any, result: Any) -> None:
        if not self._is_one_stage and _computes(batch):
            step = getattr(result, "_kvwatch", self._ledger.step)
            self._ledger.end_step(step, Views(batch.reqs), lambda: due(batch.reqs, result))
        elif agreed := getattr(result, _VOTES, None):
            votes = [agreed.get(req.rid, 0) for req in batch.reqs]
            self._ledger.enact(Views(batch.reqs), [*votes, agreed.get(None, 0)])

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        self._ledger.handed_off(record_of(req), is_one_stage=self._is_one_stage)

    def after_release(self, *_: Any, **__: Any) -> None:
        self._ledger.settle()

    after_result = after_release

    def before_stream(self, _streamer: Any, reqs: Any, *_: Any, **__: Any) -> None:
        failed = self._ledger.failed
        for req in reqs if failed else ():
            if record_of(req) in failed and req.finished():
                requests.withhold_output(req, CLIENT_ERROR)
                failed.remove(record_of(req))

    def before_unmap(self, _saver: Any, tag: str | None) -> None:
        if memory.covers_pool(tag):
            self._kv.unmapping()

    def after_map(self, _result: Any, _saver: Any, tag: str | None) -> None:
        if memory.covers_pool(tag):
            self._kv.mapped()


class StageHooks(_Part):
    """Stages cannot reduce together, so their votes ride with the batch, and back with its result.

    A stage that lacks a vote of its own still passes on the others'.
    """

    _earlier: dict[str | None, int] | None = None

    def before_launch_stage(
        self, _scheduler: Any, _id: int, _batch: Any, sent: Any, *_: Any
    ) -> None:
        self._earlier = None if sent is None else sent.tensors.pop(_VOTES, None)

    def after_launch_stage(
        self, launched: Any, scheduler: Any, _id: int, batch: Any, _sent: Any, *more: Any
    ) -> None:
        if not _computes(batch):
            return
        cast, (result, _event), (_metadata, outputs) = dict(self._earlier or {}), launched, more

        def add(_seqs: object, votes: Sequence[int]) -> None:
            ids = [*(req.rid for req in batch.reqs), None]
            cast.update((rid, vote) for rid, vote in zip(ids, votes, strict=True) if vote)

        try:
            self._ledger.poll(self._ledger.step, Views(batch.reqs), add, lambda: due(batch.reqs))
        finally:
            if cast and scheduler.pp_group.is_last_rank:
                outputs[-1][1].tensors[_VOTES] = cast
            elif cast:
                # A replayed graph gives the same object each time.
                sent = result.pp_hidden_states_proxy_tensors
                result.pp_hidden_states_proxy_tensors = type(sent)(sent.tensors | {_VOTES: cast})

    def after_stage_result(
        self, result: Any, _scheduler: Any, _batch: Any, _metadata: Any, outputs: Any
    ) -> None:
        setattr(result, _VOTES, outputs.tensors.get(_VOTES))
