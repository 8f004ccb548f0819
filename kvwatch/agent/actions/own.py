"""The operator's own actions: a signed HTTP request, or a program, which no shell reads."""

import contextlib
import hashlib
import hmac
import json
import os
import shutil
import signal
import subprocess
import time
from typing import Any, Generic, TypeVar

import httpx

from kvwatch.agent.actions.base import SKIPPED, Action, ActionError, Outcome
from kvwatch.agent.config.sections import CommandConfig, WebhookConfig
from kvwatch.agent.config.values import tls_context
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState
from kvwatch.core import records
from kvwatch.engines.transport import Bounded
from kvwatch.telemetry import tracing

_Config = TypeVar("_Config", WebhookConfig, CommandConfig)


class OwnAction(Action, Generic[_Config]):
    def __init__(self, deployment: str, node: Node, config: _Config) -> None:
        super().__init__(config.name, node)
        self.repeat_s = config.repeat_s
        self._deployment = deployment
        self._config: _Config = config

    def covers(self, state: ModelState) -> bool:
        return super().covers(state) if self._config.scope == "node" else state.is_out_everywhere

    def _notice(self, event: str, state: ModelState) -> dict[str, Any]:
        """What it is told. The `id` is the same each time that it is repeated."""
        holding = state.holding(self._node.id) if event == "disable" else None
        trip, enable = holding[1] if holding else None, state.enable
        cause = trip or enable
        return {
            "format": records.FORMAT_VERSION,
            "id": holding[0] if holding else f"enable-{enable.serial if enable else 0}",
            "event": event,
            "deployment": self._deployment,
            "model": state.name,
            "node": self._node.name,
            "scope": trip.scope if trip else None,
            "by": cause.by if cause else None,
            "reason": cause.reason if cause else None,
            "finding_id": trip.finding_id if trip else None,
        }


class Webhook(OwnAction[WebhookConfig]):
    has_undo = True

    def __init__(
        self, here: tuple[str, Node], config: WebhookConfig, transport: httpx.BaseTransport | None
    ) -> None:
        super().__init__(*here, config)
        self._transport = transport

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


class Command(OwnAction[CommandConfig]):
    def __init__(self, here: tuple[str, Node], config: CommandConfig, secrets: set[str]) -> None:
        """`secrets` are the variables that hold the agent's own."""
        super().__init__(*here, config)
        self.has_undo = config.enable is not None
        self._secrets = secrets

    def disable(self, state: ModelState) -> Outcome:
        check, notice = self._config.check, self._notice("disable", state)
        if check:
            with contextlib.suppress(ActionError):
                return self._run(check, notice)
        outcome = self._run(self._config.disable, notice)
        return self._run(check, notice) if check else outcome

    def enable(self, state: ModelState) -> Outcome:
        if self._config.enable is None:
            return super().enable(state)
        return self._run(self._config.enable, self._notice("enable", state))

    def dry_run(self, model: str, drill: str) -> Outcome:
        config = self._config
        for command in (config.disable, config.enable, config.check):
            if command and not shutil.which(command[0]):
                raise ActionError(f"{command[0]} is no longer a program")
        if config.drill is None:
            return Outcome("its programs exist; it has no drill command", SKIPPED)
        return self._run(
            config.drill, self._notice("drill", ModelState(name=model)) | {"id": drill}
        )

    def _run(self, command: list[str], notice: dict[str, Any]) -> Outcome:
        """Its output is dropped, because it may hold secrets."""
        program, model = command[0], notice["model"]
        if model.startswith("-") and any(word.startswith("{model}") for word in command[1:]):
            raise ActionError("the model's name would be taken for an option")
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("KVWATCH_", "OTEL_EXPORTER_")) and name not in self._secrets
        }
        env |= {
            f"KVWATCH_{name.upper()}": notice[name]
            for name in ("event", "model", "node", "deployment")
        }
        try:
            process = subprocess.Popen(
                [program, *(word.replace("{model}", model) for word in command[1:])],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise ActionError(f"cannot run {program}: {error}") from None
        with process:
            try:
                process.communicate(json.dumps(notice).encode(), self._config.timeout_s)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise ActionError(f"{program} ran for over {self._config.timeout_s:g} s") from None
        if process.returncode:
            raise ActionError(f"{program} exited with status {process.returncode}")
        return Outcome(f"{program} exited with status 0")
