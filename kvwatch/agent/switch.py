"""The one thing that acts: it latches models off, and only a person's `enable` clears a latch.

The state is kept twice: in the control file, which the engines read, and in the database. A
latch in either one counts, so a crash between the two writes can only leave a model disabled.
"""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable

from kvwatch.agent.store import Event, Store
from kvwatch.core import records
from kvwatch.core.control import Control, Latch
from kvwatch.core.errors import FormatError
from kvwatch.core.files import write_atomically
from kvwatch.core.folder import Folder
from kvwatch.core.modes import Mode

log = logging.getLogger("kvwatch")


class Switch:
    def __init__(
        self, folder: Folder, store: Store, deployment: str, clock: Callable[[], float] = time.time
    ) -> None:
        self._path = folder.control
        self._store = store
        self._deployment = deployment
        self._clock = clock
        self._lock = threading.Lock()
        # Replaced whole and never changed in place, so readers need no lock.
        self.control = self._recover()
        # What the database has yet to take. None is a change of state with no event.
        self._unsaved: list[Event | None] = [None]
        self.persist()

    def is_disabled(self, model: str) -> bool:
        return model in self.control.latches

    def disable(
        self, model: str, by: str, reason: str, finding_id: str | None = None, scope: str = "model"
    ) -> bool:
        """Returns whether anything changed. If the disk fails, the latch still holds in memory."""
        with self._lock:
            held = self.control.latches.get(model)
            if held and (held.scope == "model" or scope == "node"):
                self._persist()
                return False
            now = self._clock()
            latch = Latch(
                deployment=self._deployment,
                scope=scope,
                since=now,
                by=by,
                reason=reason,
                finding_id=finding_id,
            )
            self.control = Control(self.control.mode, self.control.latches | {model: latch})
            log.critical("Disabled %r (%s): %s", model, by, reason)
            self._unsaved.append(Event(now, "disable", model, by, reason))
            self._persist()
            return True

    def enable(self, model: str, by: str, reason: str, *, forced: bool) -> bool:
        with self._lock:
            if not self.is_disabled(model):
                return False
            latches = {name: held for name, held in self.control.latches.items() if name != model}
            event = Event(self._clock(), "enable", model, by, reason, forced)
            self._commit(dataclasses.replace(self.control, latches=latches), event)
            log.warning("Enabled %r (%s): %s", model, by, reason)
            return True

    def set_mode(self, mode: Mode, by: str) -> None:
        with self._lock:
            if mode is not self.control.mode:
                event = Event(self._clock(), "mode", None, by, mode.value)
                self._commit(dataclasses.replace(self.control, mode=mode), event)
                log.warning("The mode is now %s (%s)", mode.value, by)

    def persist(self) -> bool:
        """Bring both copies up to date. Returns whether the control file had to be rewritten."""
        with self._lock:
            return self._persist()

    def _persist(self) -> bool:
        try:
            return self._write_if_different()
        finally:
            while self._unsaved:
                self._store.save_control(self.control, self._unsaved[0])
                del self._unsaved[0]

    def _commit(self, control: Control, event: Event) -> None:
        """For changes that may loosen protection: they count only once both copies have them."""
        self._persist()
        self._unsaved.append(None)  # puts the database back, should the file fail
        self._store.save_control(control, None)
        self._write(control)
        self.control, self._unsaved = control, [event]
        self._persist()

    def _write_if_different(self) -> bool:
        with contextlib.suppress(OSError):
            if self._path.read_bytes() == records.encode(self.control):
                return False
        self._write(self.control)
        return True

    def _write(self, control: Control) -> None:
        write_atomically(self._path, records.encode(control), durable=True)

    def _recover(self) -> Control:
        stored = self._store.control()
        try:
            on_file = Control.decode(self._path.read_bytes())
        except FileNotFoundError:
            return stored or Control()
        except (OSError, FormatError) as error:
            if stored is None:
                raise FormatError(
                    f"cannot read {self._path} ({error}), and it may hold a latch;"
                    " repair it, or delete it to enable every model"
                ) from error
            log.error("Cannot read %s (%s); restoring it from the database", self._path, error)
            return stored
        return Control(on_file.mode, (stored.latches if stored else {}) | on_file.latches)
