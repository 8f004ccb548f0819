"""The `switch` section of the config file."""

import shutil
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from kvwatch.agent.config.sections import ANY_CASE, Section
from kvwatch.agent.config.values import CaFile, Name, Seconds, Secret, Server, Url

_BUILT_IN = ("engines", "load_balancer", "fleet", "router")


def _runnable(command: list[str]) -> list[str]:
    if any("\0" in argument for argument in command):
        raise ValueError("an argument holds a NUL character")
    if not shutil.which(command[0]):
        raise ValueError(
            f"{command[0]!r} is not a program; no shell is used, so list each argument on its own"
        )
    return command


Command = Annotated[list[str], Field(min_length=1), AfterValidator(_runnable)]


class _ActionConfig(Section):
    name: Name
    # With "node" it also runs when only this node is taken out.
    scope: Annotated[Literal["model", "node"], ANY_CASE] = "model"
    timeout_s: Seconds = 10
    repeat_s: Seconds = 60


class WebhookConfig(_ActionConfig):
    url: Url
    secret: Secret
    bearer: Secret | None = None
    ca_file: CaFile | None = None


class CommandConfig(_ActionConfig):
    disable: Command
    enable: Command | None = None
    check: Command | None = None
    drill: Command | None = None


class SwitchConfig(Section):
    # None stands for the top-level `router`.
    routers: list[Server] | None = None
    router_key: Secret | None = None
    load_balancer: bool = False
    page_after_s: Seconds = 30
    webhooks: list[WebhookConfig] = Field(default=[])
    commands: list[CommandConfig] = Field(default=[])

    @model_validator(mode="after")
    def _names_differ(self) -> "SwitchConfig":
        names = [*_BUILT_IN, *(action.name for action in (*self.webhooks, *self.commands))]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the action name {twice[0]!r} is taken")
        return self
