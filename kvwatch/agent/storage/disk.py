"""Keeps the folder fit for a latch: writable, with room, and safe from other users and cleaning.

Some of the disk is held in reserve, and given up when the disk is full. The hooks can then still
write the finding that disables a model, and the agent can store it.
"""

import contextlib
import itertools
import os
import stat
import tempfile
from pathlib import Path

from kvwatch.core.folder import NEVER_AGED, Folder
from kvwatch.core.messages import InputError

RESERVE_BYTES = 8 << 20
_NEARLY_FULL_BYTES = 1 << 20


class WriteProbe:
    def __init__(self, folder: Folder) -> None:
        self._turns = itertools.cycle([folder.spool, folder.root, folder.engines, folder.private])
        # Replaced whole, so readers need no lock.
        self._failing: dict[Path, str] = {}

    @property
    def problem(self) -> str | None:
        return next(iter(self._failing.values()), None)

    def step(self) -> None:
        """Tries one of the folders in turn, and each that failed last time."""
        failing = {}
        for path in dict.fromkeys([*self._failing, next(self._turns)]):
            try:
                with tempfile.TemporaryFile(dir=path, prefix=".", buffering=0) as file:
                    file.write(b" ")
            except FileNotFoundError:
                pass  # the agent makes it anew
            except OSError as error:
                failing[path] = f"cannot write to {path}: {error.strerror}"
        self._failing = failing


class Reserve:
    def __init__(self, folder: Folder) -> None:
        # Why the disk cannot be relied on.
        self.problem: str | None = None
        self._folder = folder
        self._path = folder.private / "reserve"

    def step(self) -> None:
        try:
            if not (self.release_if_full() or self._path.exists()):
                with self._path.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._path.unlink()
            self.problem = f"cannot write to {self._folder.private}: {error.strerror}"

    def release_if_full(self) -> bool:
        disk = os.statvfs(self._folder.private)
        least = _NEARLY_FULL_BYTES if self._path.exists() else 2 * RESERVE_BYTES
        # Some file systems do not count their space.
        is_full = bool(disk.f_blocks) and disk.f_bavail * disk.f_frsize < least
        if is_full:
            self._path.unlink(missing_ok=True)
        self.problem = f"the disk of {self._folder.root} is full" if is_full else None
        return is_full


def secure(folder: Folder) -> str | None:
    """Takes away what would let another user clear a latch. Returns what it could not.

    With the sticky bit, only a file's owner can delete it. The group keeps its right to write,
    as the system's cleaning removes an empty spool, which an engine must be able to make anew.
    """
    root, sticky = folder.root, 0
    if root.parent.stat().st_mode & stat.S_IWOTH and not root.is_mount():
        _claim(root)
        sticky = stat.S_ISVTX
    _change_mode(root, add=sticky, remove=stat.S_IWOTH)
    # An engine may rely on these being open.
    for path in (folder.spool, folder.engines):
        if path.stat().st_mode & stat.S_IWOTH:
            _change_mode(path, add=stat.S_ISVTX)
    for path in (root, folder.spool):
        if path.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            return f"any user can delete a latch or a finding in {path}: run chmod +t on it"
    return None


def keep_from_ageing(folder: Folder) -> None:
    """For the files that were not written with the bit, such as SQLite's."""
    for parent in (folder.root, folder.private):
        for path in parent.iterdir():
            if path.is_file() and not path.is_symlink():
                _change_mode(path, add=NEVER_AGED)


def _claim(root: Path) -> None:
    """Anyone can make a folder in a place such as /var/tmp, but only in a group of their own."""
    found, user = root.lstat(), os.geteuid()
    if found.st_uid in (0, user) or found.st_gid in (os.getegid(), *os.getgroups()):
        return
    if user != 0 or stat.S_ISLNK(found.st_mode):
        raise InputError(
            f"{root} belongs to the user {found.st_uid}, who could clear any latch in it;"
            " give it to the agent's user or group, or set KVWATCH_DIR"
        )
    # That user may well be the engine's, which goes on through its group.
    os.chown(root, 0, -1, follow_symlinks=False)
    _change_mode(root, add=stat.S_IRGRP | stat.S_IXGRP)


def _change_mode(path: Path, *, add: int = 0, remove: int = 0) -> None:
    with contextlib.suppress(OSError):  # it is another user's, or the disk is read-only
        mode = stat.S_IMODE(path.stat().st_mode)
        if (wanted := (mode | add) & ~remove) != mode:
            path.chmod(wanted)
