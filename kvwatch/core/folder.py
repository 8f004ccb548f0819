"""The folder that one node's hooks and agent share, and how its files are read and written.

It is their only channel. Readers never see half of a write.
"""

import contextlib
import os
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

# The same for every user, writable without set-up, and kept across reboots.
DEFAULT_FOLDER = Path("/var/tmp/kvwatch")
# Engine and agent may be different users of one group. Everyone else stays out.
_SHARED = 0o2770
# systemd-tmpfiles deletes old files under /var/tmp, except those that have the sticky bit.
NEVER_AGED = stat.S_ISVTX


@dataclass(frozen=True)
class Folder:
    root: Path

    @classmethod
    def from_environment(cls) -> "Folder":
        # Unlike Path's, this leaves an unknown ~user as it is, and does not raise.
        root = os.path.expanduser(os.environ.get("KVWATCH_DIR") or DEFAULT_FOLDER)  # noqa: PTH111
        return cls(Path(root).absolute())

    @property
    def control(self) -> Path:
        return self.root / "control.json"

    @property
    def canary_key(self) -> Path:
        return self.root / "canary-key.json"

    @property
    def spool(self) -> Path:
        """One file per finding, until the agent has stored it."""
        return self.root / "spool"

    @property
    def engines(self) -> Path:
        return self.root / "engines"

    @property
    def private(self) -> Path:
        """The agent's own files."""
        return self.root / "agent"

    def report(self, engine: str, rank: int) -> Path:
        return self.engines / f"{quote(engine, safe='')}.{rank}.json"

    def shutdown(self, engine: str) -> Path:
        return self.engines / f"{quote(engine, safe='')}.stopped"

    def create(self) -> None:
        for path in (self.root, self.spool, self.engines):
            if not path.is_dir():
                with contextlib.suppress(FileExistsError):
                    path.mkdir(parents=True)
                    path.chmod(_SHARED)

    def guard(self) -> None:
        """Where anyone may write, as in some volumes, lets only a file's owner delete it."""
        with contextlib.suppress(OSError):  # it is another user's
            mode = stat.S_IMODE(self.root.stat().st_mode)
            if mode & stat.S_IWOTH:
                self.root.chmod(mode | stat.S_ISVTX)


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
            sync(Path(temporary))
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
