"""SGLang's `EngineApi`. `/server_info` can hold API keys, so only the fields of `Engine` leave."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvwatch.core.documents import sanitize, whole
from kvwatch.core.messages import FormatError, KvwatchError, printable
from kvwatch.core.reports import EngineReport
from kvwatch.engines import hook_files, versions
from kvwatch.engines.http import Client, UnavailableError
from kvwatch.engines.model import DECODE, LIMIT_MARGIN, Engine, Fix, RankSize
from kvwatch.engines.sglang import options

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
# More tokens than speculation takes off the input limit.
_MOST_RESERVED = 4096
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


def _engine(
    info: dict[str, Any], source: str, name: str, find_context: Callable[[], int | None]
) -> Engine:
    """Raises one of `MALFORMED`. `info` has the context length only if it was given as a flag."""
    states = info.get("internal_states") or []
    if states and (reports := _reports(states)):
        return dataclasses.replace(hook_files.engine(reports), source=source)
    version, page_size = printable(info["version"]), whole(info["page_size"], 1)
    context_length = whole(info.get("context_length") or 0) or find_context()
    ranks = _ranks(info, states, context_length)
    setup, first = options.setup(info), states[0] if states else {}
    if isinstance(variables := first.get("env_vars"), dict):
        setup = options.with_environment(setup, variables, version)
    if pool_gib := first.get("memory_usage", {}).get("kvcache"):
        size = options.page_bytes(float(pool_gib), ranks[0].pool_tokens, page_size)
        setup = dataclasses.replace(setup, page_bytes=size)
    # The start-up's timings differ between any two runs.
    birth = (first.get("startup_time") or source, info.get("port"), info.get("random_seed"))
    return Engine(
        source=source,
        name=name,
        instance=hashlib.sha256(repr(birth).encode()).hexdigest()[:16],
        role=options.role(info),
        model=str(info["served_model_name"]),
        version=version,
        ranks=ranks,
        page_size=page_size,
        context_length=context_length,
        setup=setup,
    )


def saved(document: dict[str, Any], source: str) -> Engine | None:
    """None unless it is an engine's answer."""
    info = sanitize(document)
    with contextlib.suppress(*MALFORMED):
        found = _engine(info, source, source, lambda: _implied_context(info))
        listed = max(1, len(info.get("internal_states") or []))
        ranks = whole(info.get("dp_size") or 1) * whole(info.get("attn_dp_size") or 1)
        return dataclasses.replace(found, unseen_ranks=0 if listed > 1 else ranks - 1)
    return None


def _implied_context(info: dict[str, Any]) -> int | None:
    """The input limit follows from the lesser of pool and context, so a larger pool shows it."""
    pool, limit = whole(info["max_total_num_tokens"]), whole(info["max_req_input_len"])
    if "max_req_len" in info:
        context = whole(info["max_req_len"])
        return context if context < pool else None
    reserves = info.get("speculative_algorithm") or info.get("dllm_algorithm")
    context = limit + LIMIT_MARGIN
    return context if context + (_MOST_RESERVED if reserves else 0) < pool else None


def _reports(states: list[Any]) -> list[EngineReport]:
    with contextlib.suppress(KeyError, FormatError):
        return [hook_files.parse(state["kvwatch"].encode(), EngineReport) for state in states]
    return []


def _ranks(info: dict[str, Any], states: list[Any], context: int | None) -> tuple[RankSize, ...]:
    """The engine gives its first rank's limit only, so the others' follow from their pools."""
    pool, limit = whole(info["max_total_num_tokens"], 1), whole(info["max_req_input_len"])
    pools = [whole(s.get("memory_usage", {}).get("token_capacity") or pool, 1) for s in states]
    if len(pools) < 2:
        return (RankSize("", pool, limit),)
    shares = whole(info.get("dcp_size") or 1, 1) if limit > pool else 1
    context = context or limit + LIMIT_MARGIN
    margin = min(pool * shares, context) - limit
    return tuple(
        RankSize(f"DP{rank}", own, min(own * shares, context) - margin)
        for rank, own in enumerate(pools)
    )


def describe(client: Client, url: str, name: str) -> Engine | None:
    # This body can hold API keys. Only the fields of `Engine` may leave this module.
    info = client.get(f"{url}/server_info")
    with contextlib.suppress(*MALFORMED):
        engine = _engine(info, url, name, lambda: _context_length(client, url))
        return dataclasses.replace(engine, direct=options.direct_access(info))
    return None


def _context_length(client: Client, url: str) -> int | None:
    """`/server_info` has the context length only when it was given as a flag."""
    with contextlib.suppress(KvwatchError, LookupError, TypeError, ValueError):
        return whole(client.get(f"{url}/v1/models")["data"][0]["max_model_len"], 1)
    return None


def flush_cache(http: httpx.Client, engine: Engine, key: str | None) -> str | None:
    """A flush deadlocks the stages of a decode pipeline on 1.0.1, so none is sent one."""
    if engine.role == DECODE and engine.direct and engine.direct.pipeline_stages > 1:
        advice = "a flush would hang a decode pipeline; restart it, and enable with --force"
        return advice if engine.direct.keeps_prefixes else None
    url, headers = f"{engine.source}/flush_cache", {"Authorization": f"Bearer {key}"} if key else {}
    response = http.post(url, params={"timeout": _FLUSH_S}, headers=headers, timeout=2 * _FLUSH_S)
    advice = "; set admin_api_key" if response.status_code in (401, 403) else ""
    return None if response.is_success else f"HTTP {response.status_code}{advice}"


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
