"""What every node of a fleet agrees on, and how two copies of it merge.

Each disable is a *trip*, named by its origin and a rising serial. An enable clears exactly the
trips that it saw, and leaves a mark of each. Merging keeps every trip that no mark covers, so the
order of merges does not matter, and a disable that an enable did not see outlives it. No clock
decides whether a model is disabled.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from kvwatch.agent.model.node import id_of
from kvwatch.agent.model.wire import Record, changed
from kvwatch.core.control import Mode

Scope = Literal["model", "node"]
# These keep a record small. Forgetting a mark can at worst disable a model again.
_MAX_TOMBSTONES = 1000
_MAX_MODEL_TRIPS = 200
_MAX_RESTORED_WORKERS = 500
MAX_SILENCES = 200


class Trip(Record):
    serial: int
    scope: Scope
    node_id: str
    node: str
    since: float
    by: str
    reason: str
    finding_id: str | None = None
    # The class of page that stays open while it holds.
    page: str | None = None
    # With the scope "node": that node's engines of the model.
    engines: tuple[str, ...] = ()


class Tombstone(Record):
    serial: int
    time: float


class Admitted(Record):
    url: str
    name: str
    instance: str


class Enable(Record):
    serial: int
    # How many fleet-wide outages of the model have ended.
    outage: int
    # When it was asked for, and when its checks had passed.
    began: float
    time: float
    node: str
    by: str
    reason: str
    forced: bool
    admitted: tuple[Admitted, ...] = ()


class Worker(Record):
    """A router's worker, saved before its removal so that any agent can restore it."""

    serial: int
    time: float
    out: bool
    router: str
    url: str
    engine: str | None
    spec: dict[str, Any]
    # The serial of the last enable before its removal. Only a later enable lets it return.
    after_enable: int = 0
    # How often something else has lately put it back, and how long the last time took.
    returns: int = 0
    away_s: float = 0


class ModelState(Record):
    name: str
    trips: dict[str, Trip] = {}
    cleared: dict[str, Tombstone] = {}
    enable: Enable | None = None
    workers: dict[str, Worker] = {}

    @property
    def outage(self) -> int:
        return self.enable.outage if self.enable else 0

    @property
    def is_out_everywhere(self) -> bool:
        return any(trip.scope == "model" for trip in self.trips.values())

    @property
    def fingerprint(self) -> str:
        """Changes with each disable, so that an enable can say which ones its sender saw."""
        trips = sorted((origin, trip.serial) for origin, trip in self.trips.items())
        return id_of(ascii(trips))

    def holding(self, node_id: str) -> tuple[str, Trip] | None:
        """The widest and then the oldest trip that applies on this node, with its origin."""
        applying = [
            (origin, trip)
            for origin, trip in self.trips.items()
            if trip.scope == "model" or trip.node_id == node_id
        ]
        return min(applying, key=lambda o: (o[1].scope != "model", o[1].since, o[0]), default=None)

    def trips_beyond(self, seen: "ModelState") -> list[Trip]:
        return [
            trip
            for origin, trip in self.trips.items()
            if origin not in seen.trips or trip.serial > seen.trips[origin].serial
        ]

    def enabled(self, seen: "ModelState", enable: Enable) -> "ModelState":
        # The oldest marks are forgotten, so these must be the newest even if a clock was set back.
        time = max([enable.time, *(mark.time + 0.001 for mark in self.cleared.values())])
        marks = {o: Tombstone(serial=trip.serial, time=time) for o, trip in seen.trips.items()}
        return self.merge(ModelState(name=self.name, cleared=marks, enable=enable))

    def merge(self, other: "ModelState") -> "ModelState":
        if other == self:
            return self
        cleared = _union(self.cleared, other.cleared, lambda mark: (mark.serial, mark.time))
        trips = {
            origin: trip
            for origin, trip in _union(
                self.trips, other.trips, lambda trip: (trip.serial, -trip.since)
            ).items()
            if origin not in cleared or cleared[origin].serial < trip.serial
        }
        wide = sorted((t.since, origin) for origin, t in trips.items() if t.scope == "model")
        for _, origin in wide[1 : 1 - _MAX_MODEL_TRIPS]:
            del trips[origin]
        workers = _union(self.workers, other.workers, lambda w: (w.serial, w.out, w.time))
        restored = {key: worker for key, worker in workers.items() if not worker.out}
        enables = [enable for enable in (self.enable, other.enable) if enable]
        return ModelState(
            name=self.name,
            trips=trips,
            cleared=_newest(cleared, _MAX_TOMBSTONES, lambda mark: mark.time),
            enable=max(enables, key=lambda e: (e.serial, e.time, e.encode()), default=None),
            workers={key: worker for key, worker in workers.items() if worker.out}
            | _newest(restored, _MAX_RESTORED_WORKERS, lambda worker: worker.time),
        )


class ModeChoice(Record):
    mode: Mode
    # Only a choice that was made through the fleet spreads, and it outranks any other.
    shared: bool
    serial: int
    time: float
    node: str
    by: str


class Silence(Record):
    """None matches anything."""

    model: str | None
    problem: str | None
    node: str | None
    since: float
    until: float
    by: str
    reason: str
    ended_by: str | None = None


class SharedSettings(Record):
    mode: ModeChoice | None = None
    silences: dict[str, Silence] = {}

    def to_share(self) -> "SharedSettings":
        return self if self.mode is None or self.mode.shared else changed(self, mode=None)

    def merge(self, other: "SharedSettings") -> "SharedSettings":
        modes = [choice for choice in (self.mode, other.mode) if choice]
        silences = _union(
            self.silences, other.silences, lambda s: (s.ended_by is not None, -s.until)
        )
        return SharedSettings(
            mode=max(modes, key=lambda m: (m.shared, m.serial, m.time, m.encode()), default=None),
            silences=_newest(silences, MAX_SILENCES, lambda silence: silence.until),
        )


class SwitchState(Record):
    """One node's copy."""

    deployment: str
    # Whether it has ever read its fleet's copy.
    joined: bool = False
    models: dict[str, ModelState] = {}
    settings: SharedSettings = SharedSettings()

    def model(self, name: str) -> ModelState:
        return self.models.get(name) or ModelState(name=name)

    def with_model(self, state: ModelState) -> "SwitchState":
        return changed(self, models=self.models | {state.name: state})


@dataclass
class StateCell:
    """Only the switch writes it, and always whole."""

    state: SwitchState


Entry = TypeVar("Entry", bound=Record)


def _union(
    one: Mapping[str, Entry], other: Mapping[str, Entry], rank: Callable[[Entry], Any]
) -> dict[str, Entry]:
    """Where both have a key, the higher rank wins. Every node breaks a tie the same way."""
    merged = dict(one)
    for key, entry in other.items():
        if merged.setdefault(key, entry) != entry:
            merged[key] = max(merged[key], entry, key=lambda e: (rank(e), e.encode()))
    return merged


def _newest(
    entries: dict[str, Entry], limit: int, time: Callable[[Entry], float]
) -> dict[str, Entry]:
    if len(entries) <= limit:
        return entries
    return {
        key: entries[key] for key in sorted(entries, key=lambda k: (time(entries[k]), k))[-limit:]
    }
