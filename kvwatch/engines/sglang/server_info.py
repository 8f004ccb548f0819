"""Reads an engine's `/server_info`. It can hold API keys, so only the fields of `Engine` leave."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

from kvwatch.core.documents import sanitize, whole
from kvwatch.core.errors import FormatError
from kvwatch.core.reports import EngineReport
from kvwatch.core.text import printable
from kvwatch.engines import hook_files, hook_reports
from kvwatch.engines.model import LIMIT_MARGIN, Engine, RankSize
from kvwatch.engines.sglang import options

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
# More tokens than speculation takes off the input limit.
_MOST_RESERVED = 4096


def engine(
    info: dict[str, Any], source: str, name: str, find_context: Callable[[], int | None]
) -> Engine:
    """Raises one of `MALFORMED`. `info` has the context length only if it was given as a flag."""
    states = info.get("internal_states") or []
    if states and (reports := _reports(states)):
        return dataclasses.replace(hook_reports.engine(reports), source=source)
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
        found = engine(info, source, source, lambda: _implied_context(info))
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
