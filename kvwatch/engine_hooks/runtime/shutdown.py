"""Leaves word that the engine was asked to stop, so that its silence pages nobody."""

import contextlib
import threading
import time

from kvwatch.core import records
from kvwatch.core.folder import Folder, write_atomically
from kvwatch.core.reports import Shutdown

_PATIENCE_S = 1.0


def announce(folder: Folder, engine: str) -> None:
    """The process is about to exit, so this waits for the disk, but not for long."""

    def write() -> None:
        record = records.encode(Shutdown(engine, time.time()))
        with contextlib.suppress(OSError):
            write_atomically(folder.shutdown(engine), record, durable=False)

    writer = threading.Thread(target=write, name="kvwatch-shutdown", daemon=True)
    writer.start()
    writer.join(_PATIENCE_S)
