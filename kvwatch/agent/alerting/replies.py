"""Tells a responder what came of a note or of the button.

PagerDuty shows nobody a webhook's answer, and a routing key can neither add a note nor change an
incident's title. So a reply is an alert of its own, which goes through the outbox and ends itself.
"""

import contextlib
import threading
from collections.abc import Collection
from dataclasses import dataclass

from kvwatch.agent.alerting.manager import AlertManager
from kvwatch.agent.alerting.outbox import Outbox
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.model import problems
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.wire import Record, changed
from kvwatch.agent.storage.database import STORAGE_ERRORS, Database
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.messages import FormatError

# One that calls for action outlasts an escalation policy's usual half hour.
OPEN_S, URGENT_OPEN_S = 600.0, 3600.0
# PagerDuty redelivers an event for two days.
_REMEMBERED_S = 2 * 86_400.0
_MAX_REMEMBERED = 1000
_MAX_AWAITED = 100
_NAMESPACE = "replies"


class _Sent(Record):
    time: float


@dataclass(eq=False)
class Replies:
    alerts: AlertManager
    outbox: Outbox
    switch: Switch
    fleet: Fleet
    db: Database
    clocks: Clocks

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._sent: dict[str, _Sent] = {}
        with contextlib.suppress(FormatError, *STORAGE_ERRORS):  # at worst a reply is repeated
            stored = self.db.records(_NAMESPACE).items()
            self._sent = {key: _Sent.decode(content) for key, content in stored}

    def send(
        self,
        event: str,
        model: str | None,
        served: Collection[str],
        text: str,
        details: dict[str, str],
        *,
        is_urgent: bool,
    ) -> None:
        """Once for each event. Every node gives it the same key, so PagerDuty shows only one.

        With no routing key an urgent one still shows in the metrics, and Alertmanager pages for it.
        """
        part = problems.digest(event, 24)
        name = problems.DISABLE_FAILED if is_urgent else problems.REPLY
        meant = [model] if model else sorted(served)
        awaits = [name for name in meant if not self.switch.state.model(name).is_out_everywhere]
        problem = changed(
            self.alerts.alert(name, model, text, details | {"outcome": text}, part),
            severity="critical" if is_urgent else "info",
            lasts_s=URGENT_OPEN_S if is_urgent else OPEN_S,
            awaits=tuple(awaits[:_MAX_AWAITED]) if is_urgent else (),
        )
        theirs = (page for peer in self.fleet.peers() for page in peer.member.pages)
        with self._lock:
            if part in self._sent:
                return
            if not any(page.delivered and page.problem.key.endswith(part) for page in theirs):
                self.alerts.open(problem)
            self._remember(part)

    def _remember(self, part: str) -> None:
        now = self.clocks.steady()
        self._sent[part] = _Sent(time=now)
        newest_first = sorted(self._sent.items(), key=lambda sent: -sent[1].time)
        stale = [
            key
            for place, (key, sent) in enumerate(newest_first)
            if place >= _MAX_REMEMBERED or now - sent.time > _REMEMBERED_S
        ]
        for key in stale:
            del self._sent[key]
        with contextlib.suppress(*STORAGE_ERRORS):
            self.outbox.persist()  # first, or a crash could leave it remembered and unsent
            for key in (part, *stale):
                self.db.save_record(_NAMESPACE, key, self._sent.get(key))
