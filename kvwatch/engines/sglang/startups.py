"""Groups one stream's lines into start-ups. No line of a pool's size is ever left out."""

import re
from dataclasses import dataclass, field
from typing import Any

from kvwatch.engines.sglang import options
from kvwatch.engines.sglang.startup_lines import Event, Kind
from kvwatch.engines.sglang.streams import Stream
from kvwatch.logs.labels import Labels

# How many start-ups of one stream may be under way at once.
_MAX_OPEN = 256
_LATER_RANK = re.compile(r"(?:DP|PP|TP)[1-9]")


@dataclass(eq=False)
class Start:
    stream: Stream
    time: str
    # Its options line, unless that is missing.
    launch: Event | None = None
    # By rank.
    pools: dict[str, Event] = field(default_factory=dict)
    # The first line of each other kind: a draft model's pool follows the main one.
    first: dict[Kind, Event] = field(default_factory=dict)
    ready_times: set[str] = field(default_factory=set)
    # The start-ups, itself among them, whose pools could as well be each other's.
    mixed: list["Start"] = field(default_factory=list)

    @property
    def options(self) -> dict[str, Any]:
        return self.launch.values if self.launch else {}

    @property
    def role(self) -> str | None:
        return options.role(self.options) if "disaggregation_mode" in self.options else None

    @property
    def model(self) -> str:
        return str(self.options.get("served_model_name") or self.options.get("model_path") or "")

    @property
    def labels(self) -> Labels:
        return self.launch.labels if self.launch else self.stream.labels

    @property
    def is_data_parallel(self) -> bool:
        return max(self.count("dp_size"), self.count("attn_dp_size")) > 1

    @property
    def is_further_host(self) -> bool:
        """Under Ray such a host has no launcher, and shows only by its ranks' numbers."""
        if self.launch:
            return bool(self.count("node_rank"))
        allocated = self.first.get(Kind.ALLOCATED)
        later = allocated and re.search(r"\b[PT]P[1-9]", allocated.rank)
        return bool(later) and not (self.pools or self.ready_times)

    def count(self, option: str) -> int:
        value = self.options.get(option)
        return value if isinstance(value, int) else 0


def of(stream: Stream) -> list[Start]:
    """The lines may be in order of time, newest first, or one file after another."""
    events = stream.events
    orders = [events, events[::-1]]
    if all(event.time for event in events):
        orders.insert(0, sorted(events, key=lambda event: (event.time, event.kind)))
    return min((_Grouping(stream, order).starts for order in orders), key=_faults)


def _faults(starts: list[Start]) -> tuple[int, int]:
    broken = sum(not (s.launch and (s.pools or s.count("node_rank"))) for s in starts)
    return broken, sum(bool(start.mixed) for start in starts)


class _Grouping:
    def __init__(self, stream: Stream, events: list[Event]) -> None:
        self.starts: list[Start] = []
        self._stream = stream
        self._rivals: list[tuple[str, list[Start]]] = []
        self._repeated: list[Event] = []
        self._draining = False
        for event in events:
            self._add(event)
        self._settle_mixed()

    def _add(self, event: Event) -> None:
        kind = event.kind
        running = [
            start
            for start in self.starts[-_MAX_OPEN:]
            if Kind.STOPPED not in start.first and (start.time <= event.time or not event.time)
        ]
        if kind is Kind.OPTIONS:
            # The Engine class logs its options twice, and a collector may send a line again.
            last = running[-1].launch if running and not running[-1].pools else None
            if "random_seed" in event.values and _is_copy(last, event):
                self._repeated.append(event)
            else:
                self._repeated.clear()
                self.starts.append(Start(self._stream, event.time, event))
        elif kind is Kind.POOL:
            self._add_pool(event, running)
        elif kind is Kind.READY:
            # With no label, a second such line may as well be another engine's.
            may_be_copy = self._stream.title or self._repeated
            waiting = [
                start
                for start in running
                if _awaits_ready(start) or (may_be_copy and event.time in start.ready_times)
            ]
            waiting.sort(key=lambda start: (bool(start.pools), not start.ready_times))
            self._last(waiting, event).ready_times.add(event.time)
        elif kind in (Kind.ALLOCATED, Kind.SHORT):
            starting = [start for start in running if not _has_sized(start, event)]
            self._last(starting, event).first.setdefault(kind, event)
        elif kind is Kind.STOPPED:
            # After a signal an engine drains, and may log its end when the next is already up.
            is_late = self._draining and not event.values["signal"]
            self._draining = bool(event.values["signal"])
            if len(running) == 1 and not is_late:
                running[0].first[kind] = event
        elif running:
            running[-1].first.setdefault(kind, event)

    def _last(self, candidates: list[Start], event: Event) -> Start:
        """With no candidate, the line is of a start-up whose options are missing."""
        if not candidates:
            self.starts.append(Start(self._stream, event.time))
        return (candidates or self.starts)[-1]

    def _add_pool(self, event: Event, running: list[Start]) -> None:
        fits = {start: _fit(start, event) for start in running if _awaits_pool(start, event.rank)}
        if not fits and any(_is_copy(start.pools.get(event.rank), event) for start in running):
            return
        if not fits and self._repeated:
            # It was no copy, but a replica with the same seed that started in the same second.
            launch = self._repeated.pop()
            self.starts.append(Start(self._stream, launch.time, launch))
            twins = [start for start in running if start.options == launch.values]
            fits = dict.fromkeys([*twins, self.starts[-1]], _fit(self.starts[-1], event))
        best = max(fits.values(), default=None)
        candidates = [start for start, fit in fits.items() if fit == best]
        self._last(candidates, event).pools[event.rank] = event
        if len(candidates) > 1:
            self._rivals.append((event.rank, candidates))

    def _settle_mixed(self) -> None:
        """A rival that never got a pool has died. Among the others, the first to start is first."""
        for rank, candidates in self._rivals:
            rivals = [start for start in candidates if rank in start.pools]
            if len(rivals) < 2:
                continue
            pools = sorted((start.pools[rank] for start in rivals), key=lambda pool: pool.time)
            group = list(dict.fromkeys(s for rival in rivals for s in rival.mixed or [rival]))
            for start, pool in zip(rivals, pools, strict=True):
                start.pools[rank] = pool
            for start in group:
                start.mixed = group


def _is_copy(first: Event | None, second: Event) -> bool:
    return first is not None and (first.time, first.values) == (second.time, second.values)


def _has_sized(start: Start, event: Event) -> bool:
    """Whether the rank's pool was complete before this line."""
    pool = start.pools.get(event.rank)
    return pool is not None and (pool.time < event.time or bool(start.ready_times))


def _awaits_ready(start: Start) -> bool:
    """Each tokenizer worker says that it is ready."""
    room = len(start.ready_times) < max(1, start.count("tokenizer_worker_num"))
    return room and not start.count("node_rank")


def _awaits_pool(start: Start, rank: str) -> bool:
    if rank in start.pools or (start.count("node_rank") and not _LATER_RANK.search(rank)):
        return False
    if start.count("dp_size") and not start.is_data_parallel and re.search(r"\bDP[1-9]", rank):
        return False
    axes = re.sub(r"\d", "", rank)
    return all(re.sub(r"\d", "", other) == axes for other in list(start.pools)[:1])


def _fit(start: Start, pool: Event) -> tuple[bool, bool, bool, bool]:
    """Greater is more likely."""
    context, has_ranks = start.count("context_length"), "DP" in pool.rank
    return (
        not start.ready_times,
        context in (0, int(pool.values["context"])),
        has_ranks == start.is_data_parallel,
        start.launch is not None,
    )
