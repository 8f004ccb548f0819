"""Follows the canary key in the shared folder. Only `refresh` touches the disk."""

from kvwatch.core.canary_key import CanaryKey
from kvwatch.core.errors import FormatError
from kvwatch.core.folder import Folder
from kvwatch.engine_hooks.reporter import Reporter


class KeyFile:
    def __init__(self, folder: Folder, reporter: Reporter) -> None:
        # None until an agent has written one.
        self.key: bytes | None = None
        self._path = folder.canary_key
        self._reporter = reporter
        self._read: tuple[int, int] | None = None

    def refresh(self) -> None:
        try:
            status = self._path.stat()
        except OSError:
            return
        if (identity := (status.st_ino, status.st_mtime_ns)) == self._read:
            return
        try:
            self.key, self._read = CanaryKey.decode(self._path.read_bytes()), identity
        except (OSError, FormatError) as error:
            self._reporter.blind(f"cannot read {self._path}: {error}")
