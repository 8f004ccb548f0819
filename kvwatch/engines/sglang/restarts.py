"""Decides which start-ups a later one is shown to have replaced. All others are judged."""

import collections
import ipaddress
import re
from collections.abc import Collection, Hashable, Iterator

from kvwatch.engines.sglang.startup_lines import Kind
from kvwatch.engines.sglang.startups import Start
from kvwatch.engines.sglang.streams import Stream, names_one_engine

_PLACE = ("host", "port", "base_gpu_id", "node_rank", "dist_init_addr")
# What a restart changes in a label: the id of a process or container, or a count.
_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{12,}|^\d+$|\d+(?=\.log$)")
# Docker hands out the same addresses on every host.
_DOCKER_BRIDGE = ipaddress.ip_network("172.17.0.0/16")


def current(starts: list[Start]) -> list[Start]:
    """`starts` are those of one file."""
    steady = _steady({id(start.stream): start.stream for start in starts}.values())
    shared = {id(s.stream) for s in starts if len({_engine(m) for m in s.mixed}) < len(s.mixed)}
    named = {id(s.stream) for s in starts if s.stream.is_one_engine} - shared

    def marks(start: Start, *, earlier: bool) -> Iterator[Hashable]:
        """Two start-ups that share one are of the same engine."""
        own = sorted(pair for pair in start.labels.items() if pair[0] in steady)
        if id(start.stream) in named:
            yield "label", _engine(start), tuple(own)
            if not (earlier and start.launch):
                yield "stream", id(start.stream)
        without_ids = tuple((name, _ID.sub("", value)) for name, value in own)
        if _has_own_address(start) or not earlier or Kind.STOPPED in start.first:
            yield "place", _engine(start), without_ids
            if not (earlier and start.launch):
                yield "ended", id(start.stream)

    latest: dict[Hashable, str] = {}
    for start in starts:
        for mark in marks(start, earlier=False) if start.launch else ():
            latest[mark] = max(latest.get(mark, ""), start.time)
    replaced = {
        start
        for start in starts
        if start.time and any(latest.get(m, "") > _end(start) for m in marks(start, earlier=True))
    }
    # Of mixed start-ups, the one that was replaced may not be the one that had the pool.
    return [start for start in starts if not replaced.issuperset([start, *start.mixed])]


def _engine(start: Start) -> Hashable:
    return start.role, start.model, *map(start.options.get, _PLACE)


def _end(start: Start) -> str:
    return max([start.time, *start.ready_times, *(pool.time for pool in start.pools.values())])


def _steady(streams: Collection[Stream]) -> set[str]:
    """The labels that do not change with every line."""
    steady = set()
    for stream in streams:
        seen = collections.Counter(pair for event in stream.events for pair in event.labels.items())
        steady |= {name for (name, _), count in seen.items() if count > 1} | stream.labels.keys()
    return steady


def _has_own_address(start: Start) -> bool:
    """Every replica can listen on 0.0.0.0:30000, on its loopback, or under its service's name."""
    host = str(start.options.get("host") or "")
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        is_own = names_one_engine(host)
    else:
        is_own = not (address.is_unspecified or address.is_loopback or address in _DOCKER_BRIDGE)
    return is_own and bool(start.count("port"))
