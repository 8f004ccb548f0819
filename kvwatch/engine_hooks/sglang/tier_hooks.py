"""Follows pages to HiCache's host pool and storage, and back."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kvwatch.core.messages import printable
from kvwatch.core.reports import Check
from kvwatch.detectors.device.streams import Pending
from kvwatch.detectors.interface import Int64s, Storage
from kvwatch.detectors.ledger import stored_seals
from kvwatch.detectors.ledger.host_pages import HostPages
from kvwatch.detectors.ledger.ledger import Ledger
from kvwatch.engine_hooks.runtime import request_ids
from kvwatch.engine_hooks.runtime.hooks import HANDLED, Replaced
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.sglang import memory, storages
from kvwatch.engine_hooks.sglang.record import record_of
from kvwatch.support.coverage import UNSUPPORTED_STORAGE


def caches(scheduler: Any) -> list[Any]:
    return [scheduler.tree_cache] if scheduler.enable_hierarchical_cache else []


def offloaders(scheduler: Any) -> list[Any]:
    return list(filter(None, [getattr(scheduler, "decode_offload_manager", None)]))


def controllers(scheduler: Any) -> list[Any]:
    """Each has a host pool of its own."""
    return [user.cache_controller for user in (*caches(scheduler), *offloaders(scheduler))]


def host_pools(scheduler: Any) -> list[Any]:
    return [controller.storage_host_pool for controller in controllers(scheduler)]


def loading_queues(scheduler: Any) -> list[Any]:
    return [scheduler.disagg_decode_transfer_queue] if scheduler.enable_decode_hicache else []


class _Tier:
    """One controller's host pool and storage."""

    def __init__(self, controller: Any, device_layout: object, reporter: Reporter) -> None:
        self._controller, self._device_layout, self._reporter = controller, device_layout, reporter
        pool, self._page_size = controller.storage_host_pool, controller.page_size
        pages = getattr(pool, "logical_size", pool.size) // self._page_size + 1
        self.host = HostPages(pages, self._page_size, self._drop_soon)
        self._last_used: Storage | None = None

    def pages(self, host_slots: torch.Tensor) -> Int64s:
        return np.asarray(host_slots.cpu()[:: self._page_size] // self._page_size, dtype=np.int64)

    def storage(self, transfers: Any) -> Storage | None:
        self._last_used = storages.open_storage(
            self._controller, transfers or (), self._device_layout
        )
        return self._last_used

    def _drop_soon(self, keys: list[str]) -> None:
        if storage := self._last_used:
            drop = functools.partial(self._drop, storage, keys)
            threading.Thread(target=drop, name="kvwatch-drop", daemon=True).start()

    def _drop(self, storage: Storage, keys: list[str]) -> None:
        try:
            for key in keys:
                storage.drop(key, stored_seals.MOST_SEALS)
        except Exception as error:
            self._reporter.hook_failed("drop", error)


class TierHooks:
    def __init__(
        self,
        scheduler: Any,
        ledger: Ledger,
        pool: memory.KvPool,
        reporter: Reporter,
        end_ledger: Callable[[], None],
    ) -> None:
        self._reporter = reporter
        self._kv = ledger.pools[memory.KV]
        self._end_ledger = end_ledger
        # By the id of the controller, and by that of its host pool.
        self._tiers: dict[int, _Tier] = {}
        for controller in controllers(scheduler):
            tier = _Tier(controller, pool.layout, reporter)
            self._tiers |= {id(controller): tier, id(controller.storage_host_pool): tier}
            self._kv.copies.hosts.append(tier.host)
        if not self._tiers:
            raise LookupError("the engine's options ask for a tier that it does not have")
        self._offloading_controllers = [user.cache_controller for user in offloaders(scheduler)]
        self._offloading: Any = None
        self._leaving: tuple[torch.Tensor, Pending] | None = None

    def failed(self, _hook: str) -> None:
        self._end_ledger()

    # The host

    def after_host_allocate(self, host_slots: Any, host_pool: Any, *_: Any, **__: Any) -> None:
        if host_slots is not None:
            tier = self._tiers[id(host_pool)]
            tier.host.allocated(tier.pages(host_slots))

    def before_offload(self, _offloader: Any, req: Any) -> None:
        self._offloading = record_of(req)

    def before_to_host(self, controller: Any, device_indices: Any, *_: Any, **__: Any) -> None:
        if controller in self._offloading_controllers:
            self._kv.offloading(self._offloading)
        if len(device_indices):
            self._leaving = self._kv.copies.leaving(device_indices, controller.write_fence_stream)

    def after_to_host(self, host_slots: Any, controller: Any, *_: Any, **__: Any) -> None:
        labels, self._leaving = self._leaving, None
        if labels and host_slots is not None:
            tier = self._tiers[id(controller)]
            tier.host.copied(tier.pages(host_slots), *labels)

    def after_from_host(
        self, slots: Any, controller: Any, host_indices: Any, *_: Any, **__: Any
    ) -> None:
        if slots is not None and len(slots):
            tier = self._tiers[id(controller)]
            self._kv.copies.returning(slots, tier.host, tier.pages(host_indices))

    def after_start_loads(self, ticket: int, controller: Any) -> None:
        self._kv.copies.started(ticket, controller.l2_transfer_engine.host_to_device_stream)

    def after_commit_loads(self, _result: Any, _queue: Any, decode_req: Any) -> None:
        self._kv.copies.needed(decode_req.hicache_load_consumer_index)
        self._kv.prefix_loaded(record_of(decode_req.req))

    # Storage, on its own threads

    def before_to_storage(self, controller: Any, operation: Any) -> object:
        tier = self._tiers[id(controller)]
        pages = tier.pages(operation.host_indices)
        if self._reporter.blocks and not stored_seals.may_store(tier.host, pages):
            return HANDLED
        transfers = getattr(operation, "pool_transfers", None)  # decode offload's has none
        if not controller.backup_skip and (storage := tier.storage(transfers)):
            stored_seals.seal(storage, tier.host, operation.hash_value, pages)
        return None

    def after_to_storage(self, _result: Any, controller: Any, operation: Any) -> None:
        """Their request may have been failed meanwhile."""
        tier = self._tiers[id(controller)]
        pages = tier.pages(operation.host_indices)
        if self._reporter.blocks and not stored_seals.may_store(tier.host, pages):
            tier.host.discard(pages)

    def after_from_storage(
        self, hits: int, controller: Any, operation: Any, keys: Any, host_slots: Any, *more: Any
    ) -> Replaced | None:
        tier = self._tiers[id(controller)]
        pages, (_extra_info, transfers) = tier.pages(host_slots)[:hits], more
        tier.host.fetched(pages, np.zeros_like(tier.host.labels(pages)))
        if not hits:
            return None
        if (storage := tier.storage(transfers)) is None:
            self._reporter.count_checks({Check.STORAGE_SEALS: UNSUPPORTED_STORAGE})
            return None
        fetched = (keys[:hits], pages, printable(request_ids.split(str(operation.request_id))[0]))
        return Replaced(stored_seals.verify(storage, tier.host, *fetched, self._reporter))


class TierVoteHooks:
    """What all ranks must do alike once they have failed a request. These go on after an error."""

    def __init__(self, ledger: Ledger, pool: memory.KvPool) -> None:
        self._ledger, self._pool, self._kv = ledger, pool, ledger.pools[memory.KV]

    def before_offload(self, _offloader: Any, req: Any) -> object:
        return HANDLED if record_of(req) in self._ledger.failed else None

    def after_poll_tiers(self, *_: Any) -> None:
        self._kv.is_containing |= self._pool.can_finish_eviction()
        self._kv.settle()
