"""A protection in words, from the form that it has in JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvwatch.engines.protection import Level

COLUMNS = ("Model", "Fault", "Would be", "Why")
_GRAVEST_FIRST = [level.value for level in reversed(Level)]


@dataclass(frozen=True)
class Line:
    level: str
    # What each of its faults is, by name. Empty if the line is true of them all.
    faults: dict[str, str]
    # Empty for those that are stopped.
    why: str


def lines(protection: Mapping[str, Any]) -> list[Line]:
    """Faults that fare alike share a line, and the worst come first."""
    alike: dict[tuple[str, str], dict[str, str]] = {}
    for level in _GRAVEST_FIRST:
        for fault in (fault for fault in protection["faults"] if fault["level"] == level):
            why = "" if level == Level.STOPPED.value else fault["why"]
            alike.setdefault((level, why), {})[fault["fault"]] = fault["meaning"]
    return [Line(level, f if len(alike) > 1 else {}, why) for (level, why), f in alike.items()]


def rows(protections: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, ...]]:
    return [
        (
            model,
            "\n".join(map(": ".join, line.faults.items())) or "any that hooks can see",
            line.level,
            line.why,
        )
        for model, protection in protections.items()
        for line in lines(protection)
    ]
