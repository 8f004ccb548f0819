"""Reads of a bounded size, and writes that readers never see half of."""

import os
import stat
import tempfile
from pathlib import Path

# systemd-tmpfiles deletes old files under /var/tmp, except those that have the sticky bit.
NEVER_AGED = stat.S_ISVTX


def read_bounded(path: Path, limit: int) -> bytes:
    """At most one byte past `limit`, which is enough to tell that the file is too large."""
    with path.open("rb") as file:
        return file.read(limit + 1)


def write_atomically(path: Path, content: bytes, *, durable: bool, mode: int = 0o644) -> None:
    """Replace `path`. With `durable`, the new content survives a power cut once this returns."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode | NEVER_AGED)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
