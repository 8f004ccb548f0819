"""Reads an engine's setup out of its launch options and its environment."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from kvwatch.core.documents import sanitize, whole
from kvwatch.core.reports import BATCH_BOUND, DEFERRED_RELEASE, RELEASE_TIMEOUT, Setup
from kvwatch.engines import versions
from kvwatch.engines.model import DECODE, UNIFIED, DirectAccess

DEFAULT_RELEASE_TIMEOUT_S = 30.0
_DEFAULT_RESERVED_TOKENS = 512
# The engine takes a negative size for "no bound".
_ANY = -(2**63)
_DTYPES = {
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
    "fp8_e4m3": "float8_e4m3",
    "fp8_e5m2": "float8_e5m2",
    "auto": "auto",
    **{name: name for name in ("bfloat16", "float16", "float32")},
}


def role(options: Mapping[str, Any]) -> str:
    mode = str(options["disaggregation_mode"])
    return UNIFIED if mode == "null" else mode


def direct_access(options: Mapping[str, Any]) -> DirectAccess:
    keeps, reserved = not options.get("disable_radix_cache"), 0
    if options.get("disaggregation_mode") == DECODE:
        keeps = bool(options.get("disaggregation_decode_enable_radix_cache"))
        reserved = whole(options.get("num_reserved_decode_tokens", _DEFAULT_RESERVED_TOKENS))
    return DirectAccess(
        bootstrap_port=whole(options.get("disaggregation_bootstrap_port") or 0) or None,
        dp_ranks=max(1, len(options.get("internal_states") or [])),
        chunk_tokens=max(0, whole(options.get("chunked_prefill_size") or 0, _ANY)),
        keeps_prefixes=keeps,
        pipeline_stages=whole(options.get("pp_size") or 1),
        reserved_tokens=reserved,
    )


def setup(options: Mapping[str, Any]) -> Setup:
    if not options:
        return Setup()
    kv_dtype, truncate = options.get("kv_cache_dtype"), options.get("allow_auto_truncate")
    transport = options.get("disaggregation_transfer_backend")
    return Setup(
        transport=None if transport is None else str(transport),
        auto_truncate=truncate if isinstance(truncate, bool) else None,
        kv_dtype=None if kv_dtype in (None, "auto") else _DTYPES.get(str(kv_dtype), str(kv_dtype)),
        kv_dtype_follows=_DTYPES.get(str(options.get("dtype"))) if kv_dtype == "auto" else None,
        engine_checksum=options.get("disaggregation_enable_kv_checksum") is True,
        engine_canary=options.get("kv_canary") in ("log", "raise"),
    )


def defers_by_default(version: str | None) -> bool | None:
    return versions.at_least(version, "0.5.22")


def with_environment(known: Setup, variables: Mapping[str, Any], version: str | None) -> Setup:
    """`variables` holds those that are set. The others have their version's default."""
    deferred = defers_by_default(version)
    if DEFERRED_RELEASE in variables:
        deferred = str(variables[DEFERRED_RELEASE]).lower() in ("true", "1", "yes", "y", "on")
    known = dataclasses.replace(known, deferred_release=deferred)
    with contextlib.suppress(TypeError, ValueError):
        timeout_s = sanitize(float(variables.get(RELEASE_TIMEOUT, DEFAULT_RELEASE_TIMEOUT_S)))
        known = dataclasses.replace(known, release_timeout_s=timeout_s)
    with contextlib.suppress(ValueError):
        known = dataclasses.replace(known, batch_pages=whole(variables.get(BATCH_BOUND, 0), _ANY))
    return known


def page_bytes(pool_gib: float, pool_tokens: int, page_size: int) -> int | None:
    """An upper bound, as the engine rounds the pool's size to two decimals."""
    with contextlib.suppress(ValueError):
        return whole((pool_gib + 0.01) * 2**30 * page_size / max(pool_tokens, 1))
    return None
