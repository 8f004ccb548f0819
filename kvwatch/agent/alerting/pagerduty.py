"""Carries the outbox to PagerDuty's Events API v2."""

import collections
import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvwatch.agent.alerting.outbox import RESOLVE, TRIGGER, Delivery, Outbox
from kvwatch.agent.config.schema import LiveConfig
from kvwatch.agent.config.sections import PagerDutyConfig
from kvwatch.agent.config.values import tls_context
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.storage.database import Database
from kvwatch.core.messages import KvwatchError, log
from kvwatch.telemetry import tracing

SENT, FAILED, REJECTED = "sent", "failed", "rejected"
Enqueue = Callable[[PagerDutyConfig, str, str, dict[str, Any]], None]


class DeliveryError(KvwatchError):
    def __init__(self, cause: str, status: int | None = None, retry_after_s: float = 0) -> None:
        super().__init__(cause)
        self.is_final = status == 400
        self.retry_after_s = retry_after_s


def enqueue(config: PagerDutyConfig, action: str, key: str, properties: dict[str, Any]) -> None:
    """One attempt. The client's own errors can quote the key, so none is passed on."""
    # Imported here, as most agents never page and it takes time and memory.
    import pagerduty

    class OneAttempt(pagerduty.EventsApiV2Client):
        max_network_attempts = 0

        def postprocess(self, response: Any, suffix: str | None = None) -> None:
            """Raising here comes before the client's retries, which sleep without limit."""
            if not response.is_success:
                wait = response.headers.get("retry-after", "")
                status, wait_s = response.status_code, int(wait[:6]) if wait.isdecimal() else 0
                raise DeliveryError(f"PagerDuty answered {status}", status, wait_s)

    key_text = config.routing_key.value if config.routing_key else ""
    with OneAttempt(key_text, base_url=config.url, verify=tls_context(config.ca_file)) as client:
        client.timeout = math.ceil(config.timeout_s)
        try:
            client.send_event(action, dedup_key=key, **properties)
        except pagerduty.Error as error:
            cause = type(error.__cause__ or error).__name__
            raise DeliveryError(f"no proper answer from {config.url}: {cause}") from None


@dataclass
class PagerDutySender:
    config: LiveConfig
    outbox: Outbox
    db: Database
    node: str
    enqueue: Enqueue
    clocks: Clocks
    attempts: collections.Counter[str] = field(default_factory=collections.Counter)

    def step(self, *, leaks: bool) -> None:
        """Send what is due. Leaks have a thread of their own, which no other page can hold up."""
        while self.config.current.pagerduty.routing_key and (
            delivery := self.outbox.next(leaks=leaks)
        ):
            self._send(delivery)

    def _send(self, delivery: Delivery) -> None:
        alert, action = delivery.entry.problem, delivery.action
        try:
            properties = self._properties(delivery) if action == TRIGGER else {}
            cause = alert.details.get("finding_id") or alert.details.get("id")
            with tracing.span(f"page {action}", under=cause, problem=alert.name):
                self.enqueue(self.config.current.pagerduty, action, alert.key, properties)
        except Exception as error:
            known = (
                error if isinstance(error, DeliveryError) else DeliveryError(type(error).__name__)
            )
            log.error("Could not %s the page %s: %s", action, alert.key, known)
            self.attempts[REJECTED if known.is_final else FAILED] += 1
            if known.is_final:
                self.outbox.rejected(delivery, f"{known}: check pagerduty.routing_key")
            else:
                self.outbox.failed(delivery, str(known), known.retry_after_s)
            return
        self.attempts[SENT] += 1
        self.outbox.delivered(delivery)
        if action == RESOLVE or delivery.entry.triggered is None:
            done = "paged" if action == TRIGGER else "page_resolved"
            self.db.note(self.clocks.wall(), done, alert.model, self.node, "kvwatch", alert.name)

    def _properties(self, delivery: Delivery) -> dict[str, Any]:
        config, alert = self.config.current, delivery.entry.problem
        address = config.public_url()
        runbook = config.pagerduty.runbook_url or f"{address}/runbooks/{{class}}"
        at = datetime.datetime.fromtimestamp(
            self.clocks.to_wall(delivery.since), datetime.timezone.utc
        )
        payload = {
            "summary": alert.summary[:1024],
            "source": self.node,
            "severity": alert.severity,
            "timestamp": at.isoformat(timespec="milliseconds"),
            "component": alert.model,
            "group": config.deployment,
            "class": alert.name,
            "custom_details": alert.details,
        }
        return {
            "payload": {name: value for name, value in payload.items() if value is not None},
            "client": "kvwatch",
            "client_url": address,
            "links": [{"href": runbook.replace("{class}", alert.name), "text": "Runbook"}],
        }
