"""Notices that the wall clock was set, by its lead over a clock that cannot be."""

from collections.abc import Callable

# Two readings further apart than this say nothing of how their clocks differ.
_SAME_MOMENT_S = 1.0


class ClockJumpDetector:
    def __init__(self, wall: Callable[[], float], steady: Callable[[], float]) -> None:
        self.seconds = wall() - steady()
        self._wall = wall
        self._steady = steady

    def measure(self) -> float:
        """Returns how far the wall clock was set since the last measurement."""
        now, wall, last = self._steady(), self._wall(), self.seconds
        if self._steady() - now < _SAME_MOMENT_S:
            self.seconds = wall - now
        return self.seconds - last
