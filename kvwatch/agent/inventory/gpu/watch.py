"""Runs the NVML reader as a process of its own, and outlives whatever becomes of it."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from kvwatch.agent.inventory.gpu.health import Gpus
from kvwatch.core.gpus import GpuHealth
from kvwatch.core.log import log
from kvwatch.core.text import printable

HUNG_AFTER_S = 60.0
_AGAIN_S = 30.0
# A driver may be loaded after the agent has started.
_AGAIN_IF_ABSENT_S = 600.0
_READER = Path(__file__).with_name("nvml_reader.py")


class GpuWatch:
    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus
        self.hung_after_s = HUNG_AFTER_S
        self._reader: subprocess.Popen[bytes] | None = None
        self._is_absent = False

    def follow(self) -> None:
        """Blocks for as long as one reader works."""
        # One that is stuck in the driver survives a kill, and another would only join it.
        if self._reader and self._reader.poll() is None:
            return
        reader = self._reader = subprocess.Popen(
            [sys.executable, _READER],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert reader.stdout
        try:
            self._fail(self._take_readings(reader.stdout))
        finally:
            reader.kill()
            reader.stdout.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                reader.wait(1)

    def pause(self) -> None:
        time.sleep(_AGAIN_IF_ABSENT_S if self._is_absent else _AGAIN_S)

    def _take_readings(self, pipe: IO[bytes]) -> str:
        """Returns why they ended."""
        self._is_absent = False
        try:
            for line in self._lines(pipe):
                # The driver may print things of its own.
                said = json.loads(line) if line.startswith(b"{") else None
                if said and "problem" in said:
                    self._is_absent = said["absent"] and not self._gpus.all()
                    return printable(said["problem"])
                if said:
                    self._gpus.note(list(map(_health, said["gpus"])), said["xids"])
        except TimeoutError:
            return f"a call has not returned for {self.hung_after_s:g} s"
        return "its reader crashed"

    def _lines(self, pipe: IO[bytes]) -> Iterator[bytes]:
        waiting, rest = select.poll(), b""
        waiting.register(pipe, select.POLLIN)
        while waiting.poll(self.hung_after_s * 1000):
            if not (chunk := os.read(pipe.fileno(), 1 << 16)):
                return
            *lines, rest = (rest + chunk).split(b"\n")
            yield from lines
        raise TimeoutError

    def _fail(self, why: str) -> None:
        problem = None if self._is_absent else why
        if problem and problem != self._gpus.problem:
            log.warning("Cannot read the GPUs through NVML: %s", problem)
        self._gpus.problem = problem


def _health(reading: dict[str, Any]) -> GpuHealth:
    processes = {int(pid): used for pid, used in reading.pop("processes", {}).items()}
    return GpuHealth(**reading, processes=processes, time=time.time())
