"""Who did what: the entries of a timeline, and those that a change of state implies."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvwatch.agent.model.state import ModelState, SharedSettings

DISABLE, REMOVE_NODE, ENABLE, MODE = "disable", "remove_node", "enable", "mode"
SILENCE, END_SILENCE = "silence", "end_silence"
BY_THE_SWITCH = (DISABLE, REMOVE_NODE, ENABLE, MODE, SILENCE, END_SILENCE)


@dataclass(frozen=True)
class Event:
    """Every node derives an equal event from the same change, so timelines merge."""

    time: float
    action: str
    model: str | None
    node: str
    actor: str
    reason: str
    forced: bool = False


def of_model(old: ModelState, new: ModelState) -> Iterator[Event]:
    if (enable := new.enable) and enable != old.enable:
        yield Event(
            enable.time, ENABLE, new.name, enable.node, enable.by, enable.reason, enable.forced
        )
    for origin, trip in new.trips.items():
        if origin not in old.trips or old.trips[origin].since != trip.since:
            action = DISABLE if trip.scope == "model" else REMOVE_NODE
            yield Event(trip.since, action, new.name, trip.node, trip.by, trip.reason)


def of_settings(old: SharedSettings, new: SharedSettings) -> Iterator[Event]:
    if (choice := new.mode) and choice != old.mode:
        yield Event(choice.time, MODE, None, choice.node, choice.by, choice.mode.value)
    for key, silence in new.silences.items():
        if key not in old.silences:
            yield Event(silence.since, SILENCE, silence.model, "", silence.by, silence.reason)
        if silence.ended_by and silence != old.silences.get(key):
            yield Event(silence.until, END_SILENCE, silence.model, "", silence.ended_by, key)
