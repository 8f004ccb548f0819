"""Keeps other users, and the system's cleaning of old files, away from the latch."""

import contextlib
import os
import stat
from pathlib import Path

from kvwatch.core.errors import InputError
from kvwatch.core.files import NEVER_AGED
from kvwatch.core.folder import Folder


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
