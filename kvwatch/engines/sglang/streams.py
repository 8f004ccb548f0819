"""Sorts a log's lines into streams, by whatever differs in the labels around them.

A label that sets engines apart stays the same from the launcher's lines to the scheduler's, which a
line number, a record's id or a process id does not.
"""

import collections
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from kvwatch.engines.sglang.startup_lines import Event, Kind, Log
from kvwatch.logs.labels import Labels

_ROLE_WORD = re.compile("prefill|decode", re.IGNORECASE)
# Replicas share what tells their hardware, size, version, region or host, with a number or without.
_REPLICA = re.compile(
    r"(?:prefill|decode)r?(?:[-_]?(?:worker|replica|instance|engine|server|leader))?"
    r"(?:_\d\d?(?!_)|[-.]?\d\d?(?:-\d\d?)?)(?![a-z\d-]|\.\d+(?:\.\d+)?(?![\w.]))"
    # The endings that Kubernetes gives a deployment's pod.
    r"|-[b-df-hj-np-tv-xz24-9]{8,10}-[b-df-hj-np-tv-xz24-9]{5}(?![a-z\d-])|^pod/",
    re.IGNORECASE,
)
_POD = re.compile(r"(?<![a-z])pod(?:[._]?name)?(?: 0)?$", re.IGNORECASE)
_LAUNCHERS = (Kind.OPTIONS, Kind.READY)
_SCHEDULERS = (Kind.ALLOCATED, Kind.SHORT, Kind.POOL)
_ESSENTIAL = (Kind.OPTIONS, Kind.POOL)

_Key = tuple[str | None, ...]


@dataclass
class Stream:
    """The lines of one engine, or of several that nothing around them tells apart."""

    labels: Labels
    # What sets it apart from the file's other streams, for a person to find it by.
    title: str = ""
    events: list[Event] = field(default_factory=list)

    @property
    def is_one_engine(self) -> bool:
        return any(names_one_engine(value, name) for name, value in self.labels.items())


def names_one_engine(value: str, label: str = "") -> bool:
    """Whether it is a pod's name or a replica's number."""
    return bool(_REPLICA.search(value) or (value and _POD.search(label)))


def split(log: Log) -> list[Stream]:
    essential = [event for event in log.events if event.kind in _ESSENTIAL]
    names = _naming(log.events, essential)
    streams: dict[_Key, Stream] = {}
    for event in essential:
        streams.setdefault(_key(event, names), Stream(_only(event.labels, names)))
    finest = _finest(list(streams.values()))
    for event in log.events:
        stream = streams.get(_key(event, names)) or _nearest(streams.values(), event, finest)
        if stream is None and event.kind <= Kind.READY:
            stream = streams[_key(event, names)] = Stream(_only(event.labels, names))
        if stream:
            stream.events.append(event)
    _entitle(list(streams.values()))
    return list(streams.values())


def only_serving(log: Log, streams: list[Stream]) -> Iterator[str]:
    """The names under which requests were served, but no start-up was logged."""
    finest, last = _finest(streams), max((event.time for event in log.events), default="")
    for name, values in _values(streams).items():
        if name in finest or len(values) > 1:
            for value, since in log.serving.get(name, {}).items():
                # A lesser label that changes after the last start-up is a store's, such as a day's
                # index.
                if value not in values and (name in finest or since <= last):
                    yield value


def first_served(log: Log, stream: Stream) -> str:
    """Empty if it shows no request."""
    times = [log.serving.get(name, {}).get(value, "") for name, value in stream.labels.items()]
    return max(times, default=log.first_served)


def _key(event: Event, names: Collection[str]) -> _Key:
    return tuple(map(event.labels.get, names))


def _only(labels: Labels, names: Collection[str]) -> Labels:
    return {name: labels[name] for name in names if name in labels}


def _naming(events: list[Event], essential: list[Event]) -> list[str]:
    def pairs(kinds: tuple[Kind, ...]) -> set[tuple[str, str]]:
        return {pair for event in events if event.kind in kinds for pair in event.labels.items()}

    launchers, schedulers = pairs(_LAUNCHERS), pairs(_SCHEDULERS)
    linked = launchers & schedulers
    linked |= {pair for pair in launchers | schedulers if _ROLE_WORD.search(pair[1])}
    unpaired = {name: _unpaired(essential, [name]) for name in sorted({n for n, _ in linked})}
    # Counters meet by chance.
    words = {name for name, value in linked if not value.isdigit()}
    names = [n for n, count in unpaired.items() if n in words or 2 * count <= len(essential)]

    # A label such as a store's shard parts a start-up's lines. Without it, all of them pair up.
    options = [event for event in essential if event.kind is Kind.OPTIONS]
    fewer = names
    for name in sorted(names, key=lambda name: -unpaired[name]):
        if not _unpaired(essential, fewer):
            return fewer
        others = [other for other in fewer if other != name]
        if not _may_name_engines(name, others, options):
            fewer = others
    return names if _unpaired(essential, fewer) else fewer


def _may_name_engines(name: str, others: list[str], options: list[Event]) -> bool:
    """Not if another label numbers each role's engines, or the others tell as many apart."""

    def numbers_engines(label: str) -> bool:
        return all(names_one_engine(event.labels.get(label, ""), label) for event in options)

    def told_apart(labels: list[str]) -> int:
        return len({_key(event, labels) for event in options})

    if numbers_engines(name):
        return True
    return not any(map(numbers_engines, others)) and told_apart([name, *others]) > told_apart(
        others
    )


def _unpaired(essential: list[Event], names: list[str]) -> int:
    """Options without a pool, and pools without options, if these labels make the streams."""
    keys = {kind: {_key(e, names) for e in essential if e.kind is kind} for kind in _ESSENTIAL}
    paired = keys[Kind.OPTIONS] & keys[Kind.POOL]
    return sum(_key(e, names) not in paired and not e.values.get("node_rank") for e in essential)


def _values(streams: list[Stream]) -> dict[str, set[str]]:
    values = collections.defaultdict(set)
    for stream in streams:
        for name, value in stream.labels.items():
            values[name].add(value)
    return values


def _finest(streams: list[Stream]) -> list[str]:
    """The labels that tell the most streams apart, and so most likely name engines."""
    merit = {
        name: (len(values), all(map(_ROLE_WORD.search, values)))
        for name, values in _values(streams).items()
    }
    best = max(merit.values(), default=None)
    return [name for name in merit if merit[name] == best]


def _nearest(streams: Collection[Stream], event: Event, finest: list[str]) -> Stream | None:
    """For a lesser line, whose other labels may differ or be missing."""
    own = _only(event.labels, finest).items()
    matching = [stream for stream in streams if own <= stream.labels.items()]
    if not own and len(matching) > 1:
        return None
    return max(matching, key=lambda s: len(s.labels.items() & event.labels.items()), default=None)


def _entitle(streams: list[Stream]) -> None:
    """With as few labels as tell the streams apart."""
    values = _values(streams)
    names: list[str] = []
    count = 1
    for name in sorted(values, key=lambda n: (-len(values[n]), max(map(len, values[n])) > 60, n)):
        more = len({tuple(map(stream.labels.get, [*names, name])) for stream in streams})
        if more > count:
            names, count = [*names, name], more
    for stream in streams:
        stream.title = " ".join(_only(stream.labels, names).values())
