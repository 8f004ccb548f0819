"""The remote kill switch. These routes can disable a model and nothing else."""

import hashlib
import hmac
import re
from typing import Any, TypeVar

import pydantic
from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import AwareDatetime, BaseModel, Field

from kvwatch.agent.requests import MAX_MODEL_CHARS, require
from kvwatch.agent.service import Agent
from kvwatch.core.text import printable

_COMMAND = re.compile(r"\s*kvwatch\s+disable\s+(\S+)\s*(.*)", re.IGNORECASE | re.DOTALL)
Body = TypeVar("Body", bound=BaseModel)


class _Alert(BaseModel):
    status: str
    labels: dict[str, str]
    starts_at: AwareDatetime = Field(alias="startsAt")


class _Alerts(BaseModel):
    alerts: list[_Alert]


class _Event(BaseModel):
    event_type: str
    occurred_at: AwareDatetime
    agent: dict[str, Any] | None = None
    data: dict[str, Any] | None = None


class _Delivery(BaseModel):
    event: _Event


def routes(agent: Agent, pagerduty_secret: str | None) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def disable(model: str, at: float, by: str, reason: str) -> list[str]:
        """Both senders repeat themselves, so a trigger from before the last enable is spent."""
        if not (0 < len(model) <= MAX_MODEL_CHARS and model.isprintable()):
            return []
        if at <= agent.store.last_enabled(model):
            return []
        agent.switch.disable(model, printable(by), printable(reason))
        return [model]

    @router.post("/alertmanager/webhook")
    async def alertmanager(request: Request) -> dict[str, list[str]]:
        require(agent.webhook_token, request)
        disabled = []
        for alert in _parse(_Alerts, await request.body()).alerts:
            if alert.status == "firing":
                model, at = alert.labels.get("model", ""), alert.starts_at.timestamp()
                reason = f"alert {alert.labels.get('alertname', '')}"
                disabled += await run_in_threadpool(disable, model, at, "alertmanager", reason)
        return {"disabled": disabled}

    @router.post("/pagerduty/webhook")
    async def pagerduty(request: Request) -> dict[str, list[str]]:
        body = await request.body()
        if not _is_signed(body, request.headers.get("x-pagerduty-signature", ""), pagerduty_secret):
            raise HTTPException(
                401, "the signature does not match KVWATCH_PAGERDUTY_WEBHOOK_SECRET"
            )
        # Refusals suspend the subscription, so every other authentic event gets a 200.
        event = _parse(_Delivery, body).event
        command = _COMMAND.fullmatch(str((event.data or {}).get("content", "")))
        if event.event_type != "incident.annotated" or command is None:
            return {"disabled": []}
        by = f"pagerduty: {(event.agent or {}).get('summary', 'a responder')}"
        reason = " ".join(command[2].split()) or "a note on the incident"
        at = event.occurred_at.timestamp()
        return {"disabled": await run_in_threadpool(disable, command[1], at, by, reason)}

    return router


def _is_signed(body: bytes, header: str, secret: str | None) -> bool:
    if not secret:
        return False
    expected = b"v1=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest().encode()
    return any(hmac.compare_digest(part.strip().encode(), expected) for part in header.split(","))


def _parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(
            422, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        ) from None
