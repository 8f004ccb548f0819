"""A program of the operator's own. No shell reads its arguments."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from typing import Any

from kvwatch.agent.actions.base import SKIPPED, Action, ActionError, Outcome
from kvwatch.agent.config.actions import CommandConfig
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState


class Command(Action):
    def __init__(
        self, deployment: str, node: Node, config: CommandConfig, secrets: frozenset[str]
    ) -> None:
        """`secrets` are the variables that hold the agent's own."""
        super().__init__(config.name, deployment, node)
        self.repeat_s = config.repeat_s
        self.has_undo = config.enable is not None
        self._config = config
        self._secrets = secrets

    def covers(self, state: ModelState) -> bool:
        return super().covers(state) if self._config.scope == "node" else state.is_out_everywhere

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
