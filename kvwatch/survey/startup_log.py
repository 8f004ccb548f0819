"""Learns engines from what SGLang logs as it starts. The last start-up counts."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from kvwatch.core.errors import InputError
from kvwatch.core.text import printable
from kvwatch.logs import files
from kvwatch.logs.wrappers import Unwrapper
from kvwatch.survey import options
from kvwatch.survey.engines import LIMIT_MARGIN, Engine, RankSize, Survey

# A logged prompt is always quoted, so with no quote before it a match is the engine's own word.
_UNQUOTED = r"""[^'"]{0,300}?(?<!\w)"""
_NUMBER = r"\d{1,15}"
_OPTIONS, _ALLOCATED, _POOL, _CANARY, _SKIPPED = "options", "allocated", "pool", "canary", "skipped"
_LINES = {
    kind: re.compile(_UNQUOTED + pattern)
    for kind, pattern in {
        _OPTIONS: r"server_args=(?P<options>.*)",
        _ALLOCATED: r"KV Cache is allocated\.(?: dtype: torch\.(?P<dtype>\w+),)?"
        rf" #tokens: (?P<tokens>{_NUMBER})(?P<sizes>.*)",
        _POOL: rf"max_total_num_tokens=(?P<pool>{_NUMBER}),"
        rf"(?:.*\bcontext_len=(?P<context>{_NUMBER}),)?",
        _CANARY: rf"\[canary\] step=\d+ protected_tokens=(?P<tokens>{_NUMBER})",
        _SKIPPED: r"KV checksum skipped",
    }.items()
}
# The options hold API keys too, so only these are read.
_OPTION = re.compile(
    r"[{( ]'?(disaggregation_(?:mode|transfer_backend|enable_kv_checksum)|served_model_name"
    r"|page_size|context_length|(?:kv_cache_)?dtype|allow_auto_truncate|kv_canary"
    r"|dp_size|dcp_size|enable_dp_attention)(?:': |=)(?:'([^']*)'|(True|False|None|\d{1,15})\b)"
)
_CONSTANTS = {"True": True, "False": False, "None": None}
_MAX_EVENTS = 200_000


@dataclass(frozen=True)
class _Event:
    kind: str
    time: str
    rank: str
    values: dict[str, Any]


@dataclass
class _Start:
    time: str
    options: dict[str, Any]
    pools: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The first line of each other kind: a draft model's pool follows the main one.
    first: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def role(self) -> str | None:
        return options.role(self.options) if "disaggregation_mode" in self.options else None


def survey(path: str, roles: Collection[str | None]) -> Survey:
    """Read the log's engines of these roles. None stands for any role."""
    name = files.display_name(path)
    assumed = next(iter(roles)) if len(roles) == 1 else None
    try:
        by_source = _events(path)
    except files.CutShortError as error:
        return Survey([], {name: f"{error}, so its last start-up is unknown"})
    if not by_source:
        return Survey([], {name: "it holds no SGLang start-up (max_total_num_tokens=...)"})
    result, other_roles = Survey(), set()
    for container, events in by_source.items():
        source = f"{name} ({printable(container)})" if container else name
        latest = {start.role: start for start in sorted(_starts(events), key=lambda s: s.time)}
        if len(latest) > 1 and not all(start.pools for start in latest.values()):
            result |= Survey([], {source: "the lines of several engines are mixed in it"})
            continue
        for start in latest.values():
            if None not in roles and start.role not in (None, *roles):
                other_roles.add(str(start.role))
            else:
                label = f"{source} ({start.role})" if len(latest) > 1 else source
                result |= _describe(label, start, start.role or assumed)
    if not (result.engines or result.unreadable):
        raise InputError(f"{name} is the log of a {min(other_roles)} node; see --engine")
    return result


def _events(path: str) -> dict[str, list[_Event]]:
    unwrapper, count = Unwrapper(), 0
    by_source: dict[str, list[_Event]] = {}
    for line in files.lines(path):
        if (entry := unwrapper.unwrap(line)) is None:
            continue
        head = entry.text[:400]
        if not any(word in head for word in ("server_args=", "_tokens=", "KV ")):
            continue
        for kind, pattern in _LINES.items():
            if not (match := pattern.match(entry.text)):
                continue
            events = by_source.setdefault(entry.source, [])
            values = _read_options(match["options"]) if kind == _OPTIONS else match.groupdict()
            if kind == _CANARY and not int(values["tokens"]):
                break
            if not (kind in (_CANARY, _SKIPPED) and events and events[-1].kind == kind):
                events.append(_Event(kind, entry.time or "", entry.rank or "", values))
                count += 1
            break
        if count > _MAX_EVENTS:
            raise InputError(f"{path} has more start-up lines than the limit of {_MAX_EVENTS}")
    started = (_OPTIONS, _POOL)
    return {s: found for s, found in by_source.items() if any(e.kind in started for e in found)}


def _read_options(text: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, quoted, bare in _OPTION.findall(text):
        value = quoted if not bare else int(bare) if bare.isdigit() else _CONSTANTS[bare]
        found.setdefault(name, value)
    return found


def _starts(events: list[_Event]) -> Iterator[_Start]:
    times = [event.time for event in events]
    if times[0] > times[-1] and times == sorted(times, reverse=True):  # exported newest first
        events = events[::-1]
    start = None
    for event in events:
        if event.kind == _OPTIONS:
            yield from [start] if start else []
            start = _Start(event.time, event.values)
        elif start is None or (event.kind == _POOL and event.rank in start.pools):
            # A restart whose options were not kept. Only its role can be taken as unchanged.
            yield from [start] if start else []
            kept = {k: v for k, v in (start.options if start else {}).items() if k.endswith("mode")}
            start = _Start(event.time, kept)
        if event.kind == _POOL:
            start.pools[event.rank] = event.values
        else:
            start.first.setdefault(event.kind, event.values)
    yield from [start] if start else []


def _describe(source: str, start: _Start, role: str | None) -> Survey:
    known = start.options
    if not start.pools:
        return Survey([], {source: "its last start-up ends before the pool's size is logged"})
    if role is None:
        return Survey([], {source: "it does not show its role; use --prefill or --decode"})
    contexts = [int(pool["context"]) for pool in start.pools.values() if pool["context"]]
    context = max(contexts, default=_count(known, "context_length"))
    if not context:
        return Survey([], {source: "its last start-up does not show the context length"})

    # The engine's checksum came with 0.5.22, as did pool figures that cover all ranks' shares.
    shares = 1 if "disaggregation_enable_kv_checksum" in known else _count(known, "dcp_size") or 1
    pools = {rank: int(pool["pool"]) for rank, pool in sorted(start.pools.items())}
    replicas = 1 if known.get("enable_dp_attention") else _count(known, "dp_size") or 1
    seen = {word for rank in pools for word in rank.split() if word.startswith("DP")}
    page_size = _count(known, "page_size") or None
    setup = options.setup(known if len(known) > 1 else {})
    if allocated := start.first.get(_ALLOCATED):
        sizes = re.findall(r"size: (\d+\.\d+) GB", allocated["sizes"])
        setup = dataclasses.replace(setup, kv_dtype=allocated["dtype"] or setup.kv_dtype)
        if sizes and page_size:
            size = options.page_bytes(sum(map(float, sizes)), int(allocated["tokens"]), page_size)
            setup = dataclasses.replace(setup, page_bytes=size)
    engine = Engine(
        source=source,
        name=source,
        role=role,
        model=printable(known.get("served_model_name") or ""),
        version=None,
        ranks=tuple(
            RankSize(rank, pool, min(pool * shares, context) - LIMIT_MARGIN)
            for rank, pool in pools.items()
        ),
        unseen_ranks=max(0, replicas - max(len(seen), 1)),
        page_size=page_size,
        context_length=context,
        setup=setup,
        from_log=True,
        canary_tokens=int(start.first.get(_CANARY, {}).get("tokens", 0)),
        checksum_skipped=_SKIPPED in start.first,
    )
    return Survey([engine])


def _count(known: dict[str, Any], name: str) -> int:
    value = known.get(name)
    return value if isinstance(value, int) else 0
