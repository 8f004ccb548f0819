"""SGLang's `EngineApi`."""

import contextlib
import dataclasses

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvwatch.core.documents import whole
from kvwatch.core.errors import KvwatchError
from kvwatch.engines import versions
from kvwatch.engines.http import Client, UnavailableError
from kvwatch.engines.model import DECODE, Engine, Fix
from kvwatch.engines.sglang import options, server_info

TITLE = "SGLang"
FIXES = (
    Fix(
        "over_length_fix",
        "over-length",
        "0.5.20",
        "a prompt that prefill rejects is answered from other requests' pages",
        leaks_without_it=True,
    ),
    Fix(
        "over_length_fix",
        "early-reject",
        "0.5.22",
        "a prompt that prefill rejects still runs, and leaves decode waiting",
    ),
    Fix("transfer_fixes", "batch-bound", "0.5.20", "Mooncake batches cannot be bounded"),
    Fix(
        "transfer_fixes",
        "release-on-failure",
        "0.5.22",
        "a failed transfer's pages are freed while prefill may still write to them",
    ),
    Fix(
        "transfer_fixes",
        "release-agreement",
        "0.5.23",
        "ranks free an aborted transfer's pages without agreeing on it",
    ),
)
_FLUSH_S = 10
# What a latch and an idle scheduler may add to the time-out of a deferred release.
_RELEASE_MARGIN_S = 2.0
_FULL_POOL, _LONG_QUEUE = 0.9, 8


def describe(client: Client, url: str, name: str) -> Engine | None:
    # This body can hold API keys. Only the fields of `Engine` may leave this module.
    info = client.get(f"{url}/server_info")
    with contextlib.suppress(*server_info.MALFORMED):
        engine = server_info.engine(info, url, name, lambda: _context_length(client, url))
        return dataclasses.replace(engine, direct=options.direct_access(info))
    return None


def _context_length(client: Client, url: str) -> int | None:
    """`/server_info` has the context length only when it was given as a flag."""
    with contextlib.suppress(KvwatchError, LookupError, TypeError, ValueError):
        return whole(client.get(f"{url}/v1/models")["data"][0]["max_model_len"], 1)
    return None


def flush_cache(http: httpx.Client, engine: Engine, key: str | None) -> httpx.Response:
    url, headers = f"{engine.source}/flush_cache", {"Authorization": f"Bearer {key}"} if key else {}
    return http.post(url, params={"timeout": _FLUSH_S}, headers=headers, timeout=2 * _FLUSH_S)


def flush_delay_s(engine: Engine) -> float:
    """Before 0.5.23, a flush overlooks deferred releases, which then free other requests' pages."""
    setup, is_fixed = engine.setup, versions.at_least(engine.version, "0.5.23")
    if engine.role != DECODE or is_fixed or setup.deferred_release is False:
        return 0
    return (setup.release_timeout_s or options.DEFAULT_RELEASE_TIMEOUT_S) + _RELEASE_MARGIN_S


def strain(client: Client, engine: Engine, rank: int | None) -> str | None:
    with contextlib.suppress(KvwatchError, AttributeError, LookupError, TypeError, ValueError):
        for load in client.get(f"{engine.source}/v1/loads")["loads"]:
            if rank not in (None, load.get("dp_rank", 0)):
                continue
            if (usage := float(load.get("token_usage", 0))) > _FULL_POOL:
                return f"{usage:.0%} of its pool in use"
            # Decode counts every request that is in its handoff as waiting.
            waiting = whole(load.get("num_waiting_reqs", 0))
            if engine.role != DECODE and waiting > _LONG_QUEUE:
                return f"{waiting} requests waiting"
    return None


def count_aborts(client: Client, engine: Engine) -> float:
    try:
        metrics = client.get_text(f"{engine.source}/metrics")
        samples = [s for f in text_string_to_metric_families(metrics) for s in f.samples]
    except (KvwatchError, ValueError):
        samples = []
    if not any(sample.name.startswith("sglang:") for sample in samples):
        raise UnavailableError(f"{engine.source} has neither the hooks nor --enable-metrics")
    return sum(s.value for s in samples if s.name == "sglang:num_aborted_requests_total")
