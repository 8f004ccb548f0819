"""Lets two labs take turns many times a second, so that the machine's slow spells hit both."""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence

from kvwatch.lab.servers import Servers

_TURN_S = 0.05


class Pausable:
    """A lab, with a clock that stands still while its processes are stopped."""

    def __init__(self, lab: Servers) -> None:
        self._groups = [process.pid for process in lab.processes.values()]
        # The running time of its past turns, and when this one began. Replaced whole.
        self._ran: tuple[float, float | None] = (0.0, None)
        self._signal(signal.SIGSTOP)

    def clock(self) -> float:
        past_s, since = self._ran
        return past_s if since is None else past_s + time.perf_counter() - since

    def run_for(self, seconds: float) -> None:
        self._ran = (self.clock(), time.perf_counter())
        self._signal(signal.SIGCONT)
        time.sleep(seconds)
        self._signal(signal.SIGSTOP)
        self._ran = (self.clock(), None)

    def _signal(self, number: signal.Signals) -> None:
        for group in self._groups:
            os.killpg(group, number)


@contextlib.contextmanager
def taking_turns(labs: Sequence[Pausable]) -> Iterator[None]:
    done = threading.Event()

    def alternate() -> None:
        for lab in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(labs)):
            lab.run_for(_TURN_S)

    thread = threading.Thread(target=alternate)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
