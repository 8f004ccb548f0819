"""The agent's clocks, and what they show of a frozen process and of a wall clock that was set.

| Clock | For | A jump of the wall clock | A freeze |
|---|---|---|---|
| `wall` | times that people and other nodes read | moves it | counts |
| `steady` | deadlines, also those that are stored | does not | counts |
| `awake` | how long something else has kept the agent waiting | does not | does not count |
"""

import threading
import time
from collections.abc import Callable

from kvwatch.core.clock_jumps import ClockJumpDetector

# Beats come twice a second. In a gap this long the agent cannot have been watching anything.
_ASLEEP_AFTER_S = 5.0


class Clocks:
    def __init__(
        self,
        wall: Callable[[], float] = time.time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.wall = wall
        self._monotonic = monotonic
        self._origin = wall() - monotonic()
        self._lock = threading.Lock()
        self._lead = ClockJumpDetector(wall, self.steady)
        self._last_beat: float | None = None
        self._asleep_s = 0.0

    def steady(self) -> float:
        """The wall clock's time as it would be if nobody had set it since the agent started."""
        return self._origin + self._monotonic()

    def awake(self) -> float:
        with self._lock:
            now = self.steady()
            return now - self._slept_until(now)

    def asleep_s(self) -> float:
        """How long the agent has been frozen in all."""
        with self._lock:
            return self._slept_until(self.steady())

    def earliest(self) -> float:
        """The time, for a decision that must not be made too soon."""
        return min(self.wall(), self.steady())

    def to_wall(self, steady_time: float) -> float:
        return steady_time + self._lead.seconds

    def beat(self) -> tuple[float, float]:
        """Returns the time since the last beat, and how far the wall clock was set meanwhile."""
        with self._lock:
            now = self.steady()
            self._asleep_s = self._slept_until(now)
            gap_s = 0.0 if self._last_beat is None else now - self._last_beat
            self._last_beat = now
            return gap_s, self._lead.measure()

    def _slept_until(self, now: float) -> float:
        """After a freeze any thread may run first, so a gap counts before its beat has come."""
        gap_s = 0.0 if self._last_beat is None else now - self._last_beat
        return self._asleep_s + (gap_s if gap_s >= _ASLEEP_AFTER_S else 0)
