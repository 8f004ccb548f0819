"""The hooks on a request's prompt as it comes, and on its output as it ends."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvwatch.detectors.handoff.prompts import PromptRegistry
from kvwatch.detectors.tripwire import Tripwire
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher
from kvwatch.engine_hooks.sglang import memory
from kvwatch.engine_hooks.sglang.record import record_of

_DEFAULT_WEIGHTS = "default"
_EMBEDDINGS = ("input_embeds", "positional_embed_overrides")


class PromptHooks:
    def __init__(self) -> None:
        self._prompts = PromptRegistry()

    def after_arrive(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        if req.bootstrap_room is not None:
            record_of(req).prompt = self._prompts.register(req.bootstrap_room, req.origin_input_ids)

    def before_reject(self, req: Any, *_: Any, **__: Any) -> None:
        if prompt := record_of(req).prompt:
            has_media = getattr(req, "multimodal_inputs", None) is not None
            prompt.rejecting(len(req.origin_input_ids), has_media=has_media)


class CacheKeyHooks:
    """Adds to a request's key in the prefix cache whatever else shapes its KV.

    Other requests then miss its entries, and get the right answer. The ledger checks that they do.
    """

    def __init__(self, scheduler: Any, options: Mapping[str, Any], engine: str) -> None:
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._has_adapters = bool(options.get("enable_lora"))
        self._has_tiers = bool(options.get("enable_hierarchical_cache"))
        self._origin, self._arrivals = (engine, scheduler.random_seed), 0
        # Engines with other weights may share the storage.
        version = options.get("weight_version") or _DEFAULT_WEIGHTS
        is_shared = options.get("hicache_storage_backend") and version != _DEFAULT_WEIGHTS
        self._weights = f"|weights:{version}" if is_shared else ""
        self._used_versions = {"", version}
        self._new_version: str | None = None

    def after_new_weights(self, _result: Any, _updater: Any, weight_version: str | None) -> None:
        """More updates may follow, and a flush."""
        self._new_version = weight_version or self._new_version or ""

    def after_arrive(self, _result: Any, req: Any, *_: Any, **given: Any) -> None:
        self._arrivals += 1
        if self._new_version is not None:
            self._name_weights(self._new_version)
        suffix = self._weights
        if any(given.get(name) is not None for name in _EMBEDDINGS):
            suffix += f"|embeddings:{self._unique(req.rid)}"
        if self._has_adapters and given.get("extra_key"):
            # The engine joins the key and the adapter's id with nothing between them.
            suffix += f"|{len(given['extra_key'])}"
        if suffix:
            req.extra_key, record_of(req).key_suffix = (req.extra_key or "") + suffix, suffix

    def _name_weights(self, version: str) -> None:
        allocator = memory.page_allocator(self._allocator)
        if self._has_tiers or self._weights or allocator.available_size() < allocator.size:
            is_new = version not in self._used_versions
            self._weights = f"|weights:{version if is_new else self._unique(version)}"
        self._used_versions.add(version)
        self._new_version = None

    def _unique(self, text: str) -> str:
        """Not random, as the ranks of a group must agree on it."""
        return hashlib.sha256(ascii((self._origin, self._arrivals, text)).encode()).hexdigest()[:32]


@dataclass(eq=False)
class TripwireHooks:
    tripwire: Tripwire
    watcher: ControlWatcher

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        if req.finished():  # or it is retracted, and will be back
            key, since = self.watcher.key, self.watcher.serving_since
            self.tripwire.check(record_of(req).id, req.origin_input_ids, req.output_ids, key, since)
