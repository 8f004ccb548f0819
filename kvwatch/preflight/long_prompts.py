"""Filler prompts of about a wanted length, sized by the server's own count."""

import secrets
from collections.abc import Callable

from kvwatch.engines.http import UnavailableError

_CALIBRATION_REPEATS = (4, 12)


def _text(repeats: int) -> str:
    # A fresh start keeps the prompt out of the prefix cache. Digits tokenise evenly.
    return f"{secrets.randbelow(10**12):012d}.{' the' * repeats}"


class Sizer:
    def __init__(self, count_tokens: Callable[[str], int]) -> None:
        few, many = _CALIBRATION_REPEATS
        short, long = count_tokens(_text(few)), count_tokens(_text(many))
        # Rounded, as an error of one token would otherwise grow with the length.
        self._per_unit = round((long - short) / (many - few))
        if self._per_unit < 1:
            raise UnavailableError("the server's prompt token counts do not grow with the prompt")
        self._overhead = long - many * self._per_unit

    def at_most(self, tokens: int) -> str:
        return _text(max(1, (tokens - self._overhead) // self._per_unit))
