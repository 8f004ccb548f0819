"""What the agent tells the engines: the mode, and the latch of each disabled model."""

from dataclasses import dataclass, field, fields

from kvwatch.core import records
from kvwatch.core.errors import FormatError
from kvwatch.core.modes import Mode


@dataclass(frozen=True, kw_only=True)
class Latch:
    deployment: str
    # "model" when the model is at fault, "node" when only this node is.
    scope: str
    since: float
    by: str
    reason: str
    finding_id: str | None


@dataclass(frozen=True)
class Control:
    # None leaves each engine in the mode that it started with.
    mode: Mode | None = None
    latches: dict[str, Latch] = field(default_factory=dict)

    @classmethod
    def decode(cls, content: bytes) -> "Control":
        record = records.decode(content)
        try:
            return cls(
                mode=None if record["mode"] is None else Mode(record["mode"]),
                latches={
                    model: Latch(**{known.name: latch[known.name] for known in fields(Latch)})
                    for model, latch in record["latches"].items()
                },
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"a field is missing or wrong: {error}") from error
