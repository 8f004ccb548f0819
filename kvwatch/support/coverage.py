"""Decides which checks one rank can run, and names the reason for each that it cannot."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kvwatch.core.reports import ACTIVE, UNKNOWN_VERSION, Check
from kvwatch.support import releases

MISSING_HOOK, HOOK_ERROR = "hook_not_attached", "hook_error"
CHECKSUM_OFF, UNKNOWN_POOL = "checksum_off", "unknown_pool"
UNSUPPORTED_PARALLELISM, UNSUPPORTED_STORAGE = "unsupported_parallelism", "unsupported_storage"
# From this release on the hooks follow cache tiers, split engines, and state beside the pages.
FOLLOWS_ALL_SINCE = (1, 0, 1)

# Those whose workers send pages through `send_kvcache`, and then the row through `send_aux`.
TRANSPORTS = ("mooncake", "nixl", "mori")
# Those that can hold a small object beside each entry.
STORAGES = ("file", "mooncake")
# By exact class: a subclass may keep its pages somewhere else.
MHA_POOL, MLA_POOL, DSA_POOL = "MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool"
WINDOW_POOL, RECURRENT_POOL, V4_POOL = "SWAKVPool", "HybridLinearKVPool", "DeepSeekV4TokenToKVPool"
# Their requests also hold state in slots that are not in their rows.
_WITH_STATE = (WINDOW_POOL, RECURRENT_POOL, V4_POOL)
_CACHES = ("UnifiedRadixCache", "RadixCache", "ChunkCache", "SWAChunkCache")
# These write to the target's pool only beyond a request's committed tokens. A plugin's may not.
_SPECULATION = {
    *("EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP", "STANDALONE", "NGRAM"),
    *("DFLASH", "DFLY", "DSPARK", "UNO"),
}
# The layout of their passes is known.
_CHECKED_SPECULATION = {"EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM"}
# Under these options, pages are laid out, filled, moved or freed in ways that have no hook.
_OTHER_POOLS = ("enable_hisparse", "enable_unified_memory", "enable_page_major_kv_layout")
_OTHER_DTYPES = ("fp4_e2m1", "fp4_mx_block16", "fp4_e4m3_block16", "nvfp4", "mxfp8")
_OTHER_TIERS = ("enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker")
_SHARDING = (
    "enable_kv_cache_sharding",
    "enable_dsa_cache_layer_split",
    "enable_cp_tp_group_sharing",
)
_OTHER_MODELS = ("dllm_algorithm", "enable_mis", "prefill_only_disable_kv_cache", "is_embedding")
# Every option without a value that decides a check.
SWITCHES = (
    *(*_OTHER_POOLS, *_OTHER_TIERS, *_SHARDING, *_OTHER_MODELS[1:]),
    *("enable_hierarchical_cache", "disaggregation_decode_enable_offload_kvcache"),
    *("enable_prefill_cp", "enable_pdmux", "enable_encoder_swa_bounded_replay"),
)

# Whether each applies, and its name. The first that does is the reason.
_Obstacles = list[tuple[object, str]]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """An engine, by its options. The other defaults are true of most models."""

    role: str
    # The known release whose source it has, or None.
    release: str | None
    options: Mapping[str, Any]
    # None if its allocator or its device is not known.
    pool: str | None = MHA_POOL
    cache: str = _CACHES[0]
    is_decoder: bool = True
    # A window is in pages and not in a ring, and cached recurrent state is not compressed.
    has_plain_state: bool = True

    def has(self, *options: str) -> bool:
        return any(map(self.options.get, options))

    def splits(self, *sizes: str) -> bool:
        return any((self.options.get(size) or 1) > 1 for size in sizes)

    @property
    def is_old(self) -> bool:
        return releases.is_before(self.release or "", FOLLOWS_ALL_SINCE)

    @property
    def has_host_cache(self) -> bool:
        return self.has("enable_hierarchical_cache")

    @property
    def offloads(self) -> bool:
        return self.role == "decode" and self.has("disaggregation_decode_enable_offload_kvcache")

    @property
    def receives_on_host(self) -> bool:
        threshold = self.options.get("disaggregation_decode_host_receive_threshold", 1)
        return self.role == "decode" and bool(threshold < 1)

    @property
    def is_split(self) -> bool:
        """Each rank holds or computes only some of a request's positions or layers."""
        return self.splits("pp_size", "attn_cp_size", "dcp_size") or self.has("enable_prefill_cp")

    @property
    def speculation(self) -> str:
        return str(self.options.get("speculative_algorithm") or "").upper()

    @property
    def drafts_trees(self) -> bool:
        return self.speculation == "NGRAM" or self.splits("speculative_eagle_topk")

    @property
    def transport(self) -> str:
        return str(self.options.get("disaggregation_transfer_backend", TRANSPORTS[0]))

    @property
    def adds_parts(self) -> bool:
        """Whether a handoff is hashed when its two sides are split differently."""
        return not self.is_old and self.transport != "mori"

    @property
    def has_known_pool(self) -> bool:
        known = (MHA_POOL, MLA_POOL, DSA_POOL, WINDOW_POOL, RECURRENT_POOL)
        is_known = self.pool in known or (self.pool == V4_POOL and not self.is_old)
        is_other = self.has(*_OTHER_POOLS) or self.options.get("kv_cache_dtype") in _OTHER_DTYPES
        return is_known and not is_other


@dataclass(frozen=True, kw_only=True)
class Coverage:
    launch: Launch
    # The operator's choices.
    checksum: bool = True
    ledger: bool = True
    scrub: bool = False
    # The release is only inferred from the hooks' targets, so the checks only report.
    is_provisional: bool = False
    # Whether a hook that the check needs did not attach.
    lacks_hook: Callable[[Check], bool] = lambda _check: False

    def checks(self) -> dict[Check, str]:
        """Each that applies to this rank, as active or with its reason."""
        obstacles = {Check.LATCH: [self._unhooked(Check.LATCH)]} | self._of_handoffs()
        obstacles |= self._of_ledger(obstacles[Check.LENGTH])
        if self.is_provisional:
            obstacles[Check.BLOCKING] = [(True, UNKNOWN_VERSION)]
        return {check: _first(reasons) for check, reasons in obstacles.items()}

    def _of_handoffs(self) -> dict[Check, _Obstacles]:
        launch = self.launch
        if launch.role == "unified":
            return {check: [(True, "no_handoff")] for check in (Check.LENGTH, Check.CHECKSUM)}
        length = [(launch.release is None, UNKNOWN_VERSION), self._unhooked(Check.LENGTH)]
        pool = (not launch.has_known_pool, UNKNOWN_POOL)
        is_sharded = launch.has(*_SHARDING) or (launch.is_split and not launch.adds_parts)
        obstacles: dict[Check, _Obstacles] = {
            Check.LENGTH: length,
            Check.METADATA: [*length, self._unhooked(Check.METADATA)],
            Check.CHECKSUM: [
                *length,
                (launch.transport not in TRANSPORTS, "unsupported_transport"),
                (is_sharded, UNSUPPORTED_PARALLELISM),
                self._unhooked(Check.CHECKSUM),
                (not self.checksum, CHECKSUM_OFF),
                pool,
            ],
        }
        if launch.role == "decode":
            fakes = [(self.is_provisional, UNKNOWN_VERSION), self._unhooked(Check.FAKE_TRANSFER)]
            obstacles[Check.FAKE_TRANSFER] = [*length, *fakes, pool]
            # Its stages agree on requests before the gate's vote.
            obstacles[Check.HANDOFF_BLOCKING] = [
                (launch.splits("pp_size") and launch.is_old, "pipeline_parallelism"),
                self._unhooked(Check.HANDOFF_BLOCKING),
            ]
        return obstacles

    def _of_ledger(self, length: _Obstacles) -> dict[Check, _Obstacles]:
        launch, algorithm = self.launch, self.launch.speculation
        is_sharded = launch.has(*_SHARDING, "enable_pdmux") or (launch.is_split and launch.is_old)
        ledger: _Obstacles = [
            (not self.ledger, "ledger_off"),
            (launch.release is None, UNKNOWN_VERSION),
            (algorithm and algorithm not in _SPECULATION, "speculative_decoding"),
            (launch.has(*_OTHER_TIERS) or (launch.has_host_cache and launch.is_old), "hicache"),
            ((launch.offloads or launch.receives_on_host) and launch.is_old, "offload"),
            (is_sharded, UNSUPPORTED_PARALLELISM),
            (launch.has(*_OTHER_MODELS) or not launch.is_decoder, "unsupported_model"),
            (not launch.has_known_pool, UNKNOWN_POOL),
            (launch.cache not in _CACHES, "unknown_cache"),
            self._unhooked(Check.OWNERSHIP),
            # Decode learns from that check that a request's pages have been written.
            *(length if launch.role == "decode" else ()),
        ]
        seals = [*ledger, (not self.checksum, CHECKSUM_OFF)]
        is_known = algorithm in _CHECKED_SPECULATION and not (
            launch.is_old or launch.splits("pp_size")
        )
        inputs: _Obstacles = [
            *ledger,
            (algorithm and not is_known, "speculative_decoding"),
            (launch.splits("dcp_size"), UNSUPPORTED_PARALLELISM),
            (launch.has("enable_encoder_swa_bounded_replay"), "unsupported_model"),
            self._unhooked(Check.INPUTS),
        ]
        obstacles = {Check.OWNERSHIP: ledger, Check.SEALS: seals, Check.INPUTS: inputs}
        if self.scrub:
            obstacles[Check.SCRUB] = [*ledger, (self.is_provisional, UNKNOWN_VERSION)]
        if launch.pool in _WITH_STATE:
            obstacles[Check.STATE_OWNERSHIP] = [
                *ledger,
                (launch.is_old or not launch.has_plain_state, "handoff_only"),
                (launch.pool == RECURRENT_POOL and launch.has_host_cache, "hicache"),
                self._unhooked(Check.STATE_OWNERSHIP),
            ]
        if launch.has_host_cache:
            obstacles[Check.HOST_SEALS] = seals
        storage = launch.options.get("hicache_storage_backend")
        if storage and (launch.has_host_cache or launch.offloads):
            other = (storage not in STORAGES, UNSUPPORTED_STORAGE)
            obstacles[Check.STORAGE_SEALS] = [
                *ledger,
                other,
                (self.is_provisional, UNKNOWN_VERSION),
            ]
        return obstacles

    def _unhooked(self, check: Check) -> tuple[object, str]:
        return self.lacks_hook(check), MISSING_HOOK


def _first(obstacles: _Obstacles) -> str:
    return next((reason for applies, reason in obstacles if applies), ACTIVE)
