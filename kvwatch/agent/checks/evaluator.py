"""Asks each source what is wrong, and ends the alerts that none of them keeps open."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvwatch.agent.alerting.manager import AlertManager
from kvwatch.agent.alerting.outbox import Outbox
from kvwatch.agent.checks.sources import StorageSource
from kvwatch.agent.config.schema import LiveConfig
from kvwatch.agent.intake.intake import Intake
from kvwatch.agent.storage.database import STORAGE_ERRORS
from kvwatch.agent.switch.switch import Switch


@dataclass(frozen=True)
class AlertEvaluator:
    config: LiveConfig
    alerts: AlertManager
    outbox: Outbox
    switch: Switch
    intake: Intake
    storage: StorageSource
    # Each raises its alerts, and returns the keys of those that are to stay open.
    sources: Sequence[Callable[[], set[str]]]

    def step(self) -> None:
        self.alerts.inherit()
        # Or an alert that a finding has just opened could be ended before its incident is stored.
        with self.intake.lock:
            self.outbox.begin_review()
            try:
                keys = {key for source in self.sources for key in source()}
                can_send = bool(self.config.current.pagerduty.routing_key)
                self.outbox.end_all_but(keys, can_send=can_send)
                self.switch.flush()
                self.storage.failure = None
            except STORAGE_ERRORS as error:
                self.storage.failure = error
