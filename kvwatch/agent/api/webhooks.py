"""The remote kill switch. These routes can disable a model and nothing else.

Refusals suspend a PagerDuty subscription, and an error holds up the incident's later events. So
each authentic event gets a 200, and its outcome is in the body.
"""

import hashlib
import hmac
from typing import Annotated, Any, TypeVar

import pydantic
from fastapi import APIRouter, Depends, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import AwareDatetime, BaseModel, Field

from kvwatch.agent.api.auth import Auth
from kvwatch.agent.config.credentials import Credential
from kvwatch.agent.config.schema import LiveConfig
from kvwatch.agent.config.values import revealed
from kvwatch.agent.workflows import drill
from kvwatch.agent.workflows.triggers import Trigger, TriggerResult, Triggers
from kvwatch.core import documents
from kvwatch.core.messages import log, printable

_NOTE, _PRESS = "incident.annotated", "incident.custom"
Answer = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


class _Alert(BaseModel):
    status: str
    labels: dict[str, str]
    starts_at: AwareDatetime = Field(alias="startsAt")


class _Alerts(BaseModel):
    alerts: list[_Alert]


class _Summary(BaseModel):
    summary: str | None = None


class _Note(BaseModel):
    content: str
    incident: _Summary | None = None


class _NoteEvent(BaseModel):
    id: str
    occurred_at: AwareDatetime
    agent: _Summary | None = None
    data: _Note


class _LogEntry(BaseModel):
    agent: _Summary | None = None


class _Incident(BaseModel):
    title: str | None = None
    incident_key: str | None = None
    alerts: list[dict[str, Any]] | None = None


class _Press(BaseModel):
    id: str
    created_on: AwareDatetime
    incident: _Incident
    log_entries: list[_LogEntry] | None = None


def routes(auth: Auth, config: LiveConfig, triggers: Triggers) -> APIRouter:
    router, disabler = APIRouter(prefix="/v1"), Depends(auth.disabler)

    @router.post("/alertmanager/webhook")
    def alertmanager(body: _Alerts, who: Annotated[Credential, disabler]) -> Answer:
        outcomes = []
        for model, alert in _newest_firing(triggers, body.alerts).items():
            at, reason = alert.starts_at.timestamp(), f"alert {alert.labels.get('alertname', '')}"
            identity = ascii((sorted(alert.labels.items()), at))
            trigger = Trigger(identity, at, f"{who.name} (Alertmanager)")
            outcomes += triggers.from_alert(trigger, model, reason)
        return _answer(outcomes)

    @router.post("/pagerduty/action")
    async def button(
        request: Request, who: Annotated[Credential, disabler], model: str | None = None
    ) -> Answer:
        messages, outcomes = _field(await request.body(), "messages"), []
        for message in messages if isinstance(messages, list) else ():
            if press := _event(_Press, message, "event", _PRESS):
                trigger = _pressed(press, who.name)
                outcomes += await run_in_threadpool(triggers.from_button, trigger, model)
        return _answer(outcomes)

    @router.post("/pagerduty/webhook")
    async def note(request: Request) -> Answer:
        body, secret = await request.body(), revealed(config.current.pagerduty.webhook_secret)
        if not _is_signed(body, request.headers.get("x-pagerduty-signature", ""), secret):
            auth.turn_away(request, "the signature does not match pagerduty.webhook_secret")
        if not (event := _event(_NoteEvent, _field(body, "event"), "event_type", _NOTE)):
            return _answer([])
        by = f"PagerDuty ({printable(_summary(event.agent) or 'a responder')})"
        trigger = Trigger(
            event.id, event.occurred_at.timestamp(), by, _summary(event.data.incident)
        )
        return _answer(await run_in_threadpool(triggers.from_note, trigger, event.data.content))

    return router


def _newest_firing(triggers: Triggers, alerts: list[_Alert]) -> dict[str, _Alert]:
    newest, deployment = {}, triggers.switch.state.deployment
    for alert in sorted(alerts, key=lambda alert: alert.starts_at.timestamp()):
        if alert.status != "firing" or alert.labels.get("deployment", deployment) != deployment:
            continue
        if number := alert.labels.get(drill.ALERT_LABEL):
            triggers.drills.hear(printable(number), drill.ALERT)
        else:
            newest[alert.labels.get("model", "")] = alert
    return newest


def _pressed(press: _Press, credential: str) -> Trigger:
    incident = press.incident
    keys = (incident.incident_key, *(alert.get("alert_key") for alert in incident.alerts or ()))
    people = filter(None, (_summary(entry.agent) for entry in press.log_entries or ()))
    return Trigger(
        press.id,
        press.created_on.timestamp(),
        f"{credential} ({printable(next(people, 'a responder'))})",
        incident.title or "",
        " ".join(map(str, keys)),
    )


def _field(body: bytes, name: str) -> Any:
    try:
        return documents.parse(body)[name]
    except (ValueError, LookupError, TypeError):
        log.error("A webhook from PagerDuty has no %r, and is ignored", name)
        return None


def _event(kind: type[Body], given: Any, field: str, wanted: str) -> Body | None:
    if not (isinstance(given, dict) and given.get(field) == wanted):
        return None
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        log.error("Cannot read %s in a PagerDuty event %s, so it disables nothing", place, wanted)
        return None


def _summary(reference: _Summary | None) -> str:
    return (reference.summary if reference else None) or ""


def _answer(outcomes: list[TriggerResult]) -> Answer:
    told = [
        {"model": o.model, "result": o.result, "detail": printable(o.detail, 2000)}
        for o in outcomes
    ]
    return {"disabled": [o.model for o in outcomes if o.is_counted], "outcomes": told}


def _is_signed(body: bytes, header: str, secret: str | None) -> bool:
    if not secret:
        return False
    expected = b"v1=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest().encode()
    return any(hmac.compare_digest(part.strip().encode(), expected) for part in header.split(","))
