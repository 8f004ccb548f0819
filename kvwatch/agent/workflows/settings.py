"""Changes the mode, and reloads the settings."""

from dataclasses import dataclass

from kvwatch.agent.alerting.outbox import Outbox
from kvwatch.agent.config.credentials import Keyring
from kvwatch.agent.config.schema import FIXED_AT_START, LiveConfig
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.state import ModeChoice, SharedSettings
from kvwatch.agent.model.wire import changed
from kvwatch.agent.storage.database import STORAGE_ERRORS
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.control import Mode
from kvwatch.core.messages import InputError, log


@dataclass(frozen=True)
class SettingsWorkflow:
    config: LiveConfig
    node: str
    keyring: Keyring
    switch: Switch
    fleet: Fleet
    outbox: Outbox
    clocks: Clocks

    def set_mode(self, mode: Mode, by: str) -> None:
        self.fleet.update_settings(lambda now: self._with_mode(now, mode, by, self.fleet.is_shared))

    def set_own_mode(self, mode: Mode | None) -> None:
        """Not shared, or each restart of any node would undo the fleet's `kvwatch mode`."""
        if mode:
            now = self.switch.state.settings
            self.switch.merge_settings(self._with_mode(now, mode, "the settings", False))

    def reload(self) -> None:
        """On any error the old settings stay in force."""
        try:
            old, new = self.config.current, self.config.read()
            if fixed := [n for n in FIXED_AT_START if getattr(old, n) != getattr(new, n)]:
                raise InputError(f"a change to {', '.join(fixed)} needs a restart")
            self.keyring.load(new.tokens())
        except (InputError, *STORAGE_ERRORS) as error:
            self.config.problem = str(error)
            log.error("The settings were not reloaded, and the old ones stay: %s", error)
            raise
        self.set_own_mode(None if new.mode is old.mode else new.mode)
        self.config.current, self.config.problem = new, None
        self.outbox.retry_all()
        log.info("Reloaded the settings")

    def _with_mode(
        self, now: SharedSettings, mode: Mode, by: str, is_shared: bool
    ) -> SharedSettings:
        last = now.mode
        # A node that has left its fleet must still be able to outrank the fleet's last choice.
        is_shared |= bool(last and last.shared and not self.fleet.is_shared)
        if last and (last.mode, last.shared) == (mode, is_shared):
            return now
        serial, time = last.serial + 1 if last else 1, self.clocks.wall()
        choice = ModeChoice(
            mode=mode, shared=is_shared, serial=serial, time=time, node=self.node, by=by
        )
        return changed(now, mode=choice)
