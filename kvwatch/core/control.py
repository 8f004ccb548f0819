"""What the agent tells the engines: the mode, and the latch of each disabled model."""

from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from kvwatch.core import records
from kvwatch.core.messages import FormatError


class Mode(str, Enum):
    """In order of strictness."""

    OBSERVE = "observe"
    BLOCK = "block"
    ENFORCE = "enforce"

    @property
    def blocks(self) -> bool:
        return self is not Mode.OBSERVE


DEFAULT_MODE = Mode.ENFORCE


def least_strict(*modes: Mode | None) -> Mode | None:
    return next((mode for mode in Mode if mode in modes), None)


@dataclass(frozen=True, kw_only=True)
class Latch:
    deployment: str
    # "model" when the model is at fault, "node" when only this node is.
    scope: str
    since: float
    by: str
    reason: str
    finding_id: str | None
    # Which disable this is, so that an agent can tell whether an enable has cleared it.
    origin: str = ""
    serial: int = 0


@dataclass(frozen=True)
class Control:
    # None leaves each engine in the mode that it started with.
    mode: Mode | None = None
    latches: dict[str, Latch] = field(default_factory=dict)
    # Set while the agent has yet to learn which models its fleet has disabled.
    refuse_all: bool = False

    def disables(self, model: str) -> bool:
        return self.refuse_all or model in self.latches

    @classmethod
    def decode(cls, content: bytes) -> "Control":
        record = records.decode(content)
        names = [known.name for known in fields(Latch)]
        try:
            for latch in record["latches"].values():
                for known in fields(Latch):
                    kind: Any = int | float if known.type is float else known.type
                    if not isinstance(latch.get(known.name, known.default), kind):
                        raise TypeError(known.name)
            return cls(
                mode=None if record["mode"] is None else Mode(record["mode"]),
                latches={
                    model: Latch(**{name: latch[name] for name in names if name in latch})
                    for model, latch in record["latches"].items()
                },
                refuse_all=bool(record.get("refuse_all")),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"a field is missing or wrong: {error!s:.200}") from error
