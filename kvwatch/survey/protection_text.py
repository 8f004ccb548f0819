"""A protection in words, from the form that it has in JSON."""

from collections.abc import Mapping
from typing import Any

COLUMNS = ("Model", "Fault", "Is", "Why")


def rows(protections: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, ...]]:
    return [
        (model, f"{fault['fault']}: {fault['meaning']}", fault["level"], fault["why"])
        for model, protection in protections.items()
        for fault in protection["faults"]
    ]
