"""A wall clock that a test can set, for the processes that it starts with `env`.

Debian 12's libfaketime cannot do this: while it leaves the monotonic clock alone, `time.sleep`
fails in Python 3.11 and later.
"""

import shutil
import struct
from pathlib import Path

from kvwatch.lab.process import LabError, run

HOUR_S = 3600
YEAR_S = 365 * 24 * HOUR_S


class WallClock:
    """The monotonic clock and the times of files stay true."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        library, self._file = folder / "wall_clock.so", folder / "lead"
        if not shutil.which("cc"):
            raise LabError("the tests need a C compiler (Debian: gcc); put `cc` on the PATH")
        run("cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c"), "-ldl")
        # How far it is ahead of the true time.
        self.lead_s = 0
        self._file.write_bytes(struct.pack("q", 0))
        self.env = {"LD_PRELOAD": str(library), "WALL_CLOCK_LEAD": str(self._file)}

    def jump(self, seconds):
        """It counts at once, in all of them. `jump(-clock.lead_s)` sets it right."""
        self.lead_s += seconds
        with self._file.open("r+b", buffering=0) as file:
            file.write(struct.pack("q", self.lead_s))
