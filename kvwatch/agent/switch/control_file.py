"""Writes the file that the engines obey, even when the disk is full."""

import contextlib

from kvwatch.agent.process import descriptors
from kvwatch.agent.storage.encoding import EntryCache
from kvwatch.core import records
from kvwatch.core.control import Control, Latch
from kvwatch.core.folder import Folder, sync, write_atomically

_SPARE_BYTES = 1 << 16


class ControlFile:
    def __init__(self, folder: Folder) -> None:
        self.path = folder.control
        # Blocks that are set aside. Overwriting them needs no new ones.
        self._spare = folder.root / ".control.spare"
        self._latches = EntryCache[Latch](vars)
        # The newest first. A read beside a write may find any of them, and decoding takes long.
        self._encoded: list[tuple[Control | None, bytes]] = [(None, b"")]
        # Each disabled model asks once a second, so what was read is kept while the file stays.
        self._read: tuple[object, Control] = (None, Control())

    def read(self) -> Control:
        status = self.path.stat()
        version, known = (status.st_ino, status.st_size, status.st_ctime_ns), self._read
        if version != known[0]:
            content = self._content()
            control = next((own for own, encoded in self._encoded if encoded == content), None)
            known = self._read = (version, control or Control.decode(content))
        return known[1]

    def holds(self, control: Control) -> bool:
        with contextlib.suppress(OSError):
            return self._content() == self._encode(control)
        return False

    def write(self, control: Control) -> None:
        """Engines see it before it is synced, which on a busy disk can take a second."""
        content = self._encode(control)
        try:
            descriptors.with_reserve(lambda: write_atomically(self.path, content, durable=False))
            descriptors.with_reserve(lambda: sync(self.path))
            descriptors.with_reserve(lambda: sync(self.path.parent))
        except OSError as error:
            try:
                self._write_into_spare(content)
            except OSError:
                raise error from None
        finally:
            self._read = (None, control)

    def keep_a_spare(self) -> None:
        descriptors.refill()
        size = _SPARE_BYTES + len(self._encoded[0][1])
        with contextlib.suppress(OSError):
            # An attempt to use it may have cut it short.
            if not (self._spare.exists() and self._spare.stat().st_size >= size):
                write_atomically(self._spare, b" " * (size + _SPARE_BYTES), durable=False)

    def _content(self) -> bytes:
        return descriptors.with_reserve(self.path.read_bytes)

    def _encode(self, control: Control) -> bytes:
        if control is not self._encoded[0][0]:
            rest = {"format": records.FORMAT_VERSION, **vars(control)}
            del rest["latches"]
            content = self._latches.encode(rest, "latches", control.latches)
            self._encoded = [(control, content), *self._encoded[:2]]
        return self._encoded[0][1]

    def _write_into_spare(self, content: bytes) -> None:
        with self._spare.open("r+b") as file:
            file.write(content)
            file.truncate()
        sync(self._spare)
        self._spare.replace(self.path)
