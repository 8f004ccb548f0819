"""Prompts of a wanted length in tokens, sized by the server's own count."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from kvwatch.canary.markers import Marker
from kvwatch.survey.client import UnavailableError

_LEAD = "The secret code is"
_CALIBRATION_REPEATS = (4, 12)


@dataclass(frozen=True)
class Template:
    unit: str = field(repr=False)
    tail: str = ""

    @classmethod
    def plant(cls, marker: Marker) -> "Template":
        """Every stretch of its KV holds the marker, whichever pages get reused."""
        return cls(f" {_LEAD} {marker.text}.")

    @classmethod
    def probe(cls) -> "Template":
        """Holds no marker, and ends by inviting one."""
        return cls(" the", f".\n{_LEAD}")

    def text(self, repeats: int) -> str:
        # A fresh start keeps the prompt out of the prefix cache. Digits tokenise evenly.
        return f"{secrets.randbelow(10**12):012d}.{self.unit * repeats}{self.tail}"


class Sizer:
    def __init__(self, template: Template, count_tokens: Callable[[str], int]) -> None:
        few, many = _CALIBRATION_REPEATS
        short, long = count_tokens(template.text(few)), count_tokens(template.text(many))
        self._template = template
        # Rounded, as an error of one token would otherwise grow with the length.
        self._per_unit = round((long - short) / (many - few))
        if self._per_unit < 1:
            raise UnavailableError("the server's prompt token counts do not grow with the prompt")
        self._overhead = long - many * self._per_unit

    def at_most(self, tokens: int) -> str:
        return self._template.text(max(1, (tokens - self._overhead) // self._per_unit))

    def at_least(self, tokens: int) -> str:
        return self.at_most(tokens + self._per_unit - 1)
