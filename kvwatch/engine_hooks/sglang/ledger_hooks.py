"""Tells the ledger what the allocator, the prefix cache and the scheduler do."""

from collections.abc import Callable
from typing import Any

import torch

from kvwatch.detectors.ledger.ledger import CLIENT_ERROR, Ledger
from kvwatch.engine_hooks.sglang import memory, requests
from kvwatch.engine_hooks.sglang.record import Views, record_of

_IDENTITY = ("cache_salt", "extra_key", "lora_id")


class _Part:
    def __init__(self, ledger: Ledger, end_ledger: Callable[[], None]) -> None:
        self._ledger = ledger
        self._kv = ledger.pools[memory.KV]
        self._end_ledger = end_ledger

    def failed(self, _hook: str) -> None:
        self._end_ledger()


class LedgerHooks(_Part):
    """These stop after an error, when the ledger's entries may be wrong."""

    def __init__(self, ledger: Ledger, end_ledger: Callable[[], None], *, speculates: bool) -> None:
        super().__init__(ledger, end_ledger)
        self._speculates = speculates

    def after_arrive(self, _result: Any, req: Any, *_: Any, **given: Any) -> None:
        """From its constructor's arguments, before the engine can drop or merge any part."""
        record_of(req).identity = tuple(given.get(name) or None for name in _IDENTITY)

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
        self._ledger.releasing(record_of(req))

    def after_reserve(self, _slots: Any, _queue: Any, req: Any, *args: Any, **named: Any) -> None:
        prefix_len = args[1] if args[1:] else named.get("prefix_len")
        self._kv.reserved(record_of(req), prefix_len or 0, req.kv.kv_committed_len)

    def before_offer(self, *_: Any, **__: Any) -> None:
        self._kv.offering()

    def after_restore(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        self._kv.filled(record_of(req))

    after_start_restore = after_restore

    def before_launch(self, _scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
        """A prebuilt batch computes nothing, and to count it as a write would hide the leak."""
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
        if batch.forward_mode.is_decode() or batch.forward_mode.is_extend():
            step = getattr(result, "_kvwatch", self._ledger.step)
            self._ledger.end_step(step, Views(batch.reqs))

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        self._ledger.handed_off(record_of(req))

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
