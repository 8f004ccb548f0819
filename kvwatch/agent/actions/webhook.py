"""A signed HTTP request to a service of the operator's own."""

import hashlib
import hmac
import json
import time
from typing import Any

import httpx

from kvwatch.agent.actions.base import Action, ActionError, Outcome
from kvwatch.agent.config.actions import WebhookConfig
from kvwatch.agent.config.values import tls_context
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState
from kvwatch.engines.transport import Bounded
from kvwatch.telemetry import tracing


class Webhook(Action):
    has_undo = True

    def __init__(
        self,
        deployment: str,
        node: Node,
        config: WebhookConfig,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        super().__init__(config.name, deployment, node)
        self.repeat_s = config.repeat_s
        self._config = config
        self._transport = transport

    def covers(self, state: ModelState) -> bool:
        return super().covers(state) if self._config.scope == "node" else state.is_out_everywhere

    def disable(self, state: ModelState) -> Outcome:
        return self._post(self._notice("disable", state))

    def enable(self, state: ModelState) -> Outcome:
        return self._post(self._notice("enable", state))

    def dry_run(self, model: str, drill: str) -> Outcome:
        return self._post(self._notice("drill", ModelState(name=model)) | {"id": drill})

    def _post(self, notice: dict[str, Any]) -> Outcome:
        config, body, now = self._config, json.dumps(notice).encode(), str(int(time.time()))
        signed = hmac.new(config.secret.value.encode(), f"{now}.".encode() + body, hashlib.sha256)
        headers = {
            "Content-Type": "application/json",
            "X-Kvwatch-Timestamp": now,
            "X-Kvwatch-Signature": f"v1={signed.hexdigest()}",
            **tracing.headers(),
        }
        if config.bearer:
            headers["Authorization"] = f"Bearer {config.bearer.value}"
        transport = self._transport or httpx.HTTPTransport(verify=tls_context(config.ca_file))
        # The URL's path may be a secret, and the answer's body is of no use.
        host = httpx.URL(config.url).host
        try:
            with (
                httpx.Client(transport=Bounded(transport), timeout=config.timeout_s) as client,
                client.stream("POST", config.url, content=body, headers=headers) as response,
            ):
                detail = f"{host} answered {response.status_code}"
        except httpx.HTTPError as error:
            raise ActionError(f"cannot reach {host}: {type(error).__name__}") from None
        if not response.is_success:
            raise ActionError(detail)
        return Outcome(detail)
