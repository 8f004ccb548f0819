"""The agent's settings. Flags override the environment, which overrides the file."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvwatch.agent.config.credentials import SHORTEST_TOKEN, Credential, Role
from kvwatch.agent.config.sections import CanaryConfig, FleetConfig, PagerDutyConfig, SwitchConfig
from kvwatch.agent.config.sources import RawSettings
from kvwatch.agent.config.values import (
    ANY_CASE,
    NUMBER,
    Address,
    CaFile,
    File,
    Label,
    Name,
    Seconds,
    Secret,
    Section,
    Server,
    split_address,
    tls_context,
)
from kvwatch.agent.model.policy import Response
from kvwatch.core.control import DEFAULT_MODE, Mode
from kvwatch.core.findings import Kind
from kvwatch.core.messages import InputError, printable
from kvwatch.engines import versions
from kvwatch.engines.model import Engine
from kvwatch.preflight import build
from kvwatch.preflight.results import DEFAULT_LINK_GBIT, Deployment

DEFAULT_LISTEN = "127.0.0.1:19710"
# A reload cannot change these.
FIXED_AT_START = ("deployment", "node", "listen", "tls", "fleet", "router", "api_key", "canary")
# Where a secret comes from when no setting names it.
_USUAL_VARIABLES = {
    "KVWATCH_API_KEY": ("api_key",),
    "KVWATCH_ADMIN_API_KEY": ("admin_api_key",),
    "KVWATCH_PAGERDUTY_ROUTING_KEY": ("pagerduty", "routing_key"),
    "KVWATCH_PAGERDUTY_WEBHOOK_SECRET": ("pagerduty", "webhook_secret"),
}
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_PLAIN_CAUSES = {
    "extra_forbidden": "no such setting",
    "missing": "this setting is needed",
    "model_type": "it must be a section, with its settings indented below it",
    "list_type": "it must be a list, such as [first, second]",
}


def _backports(names: list[str]) -> list[str]:
    try:
        return sorted(build.backports(names))
    except InputError as error:
        raise ValueError(str(error)) from error


def _release(version: object) -> object:
    if isinstance(version, str) and not versions.parse(version):
        raise ValueError("it must be a release, such as 0.5.22")
    return version


class PreflightConfig(Section):
    backports: Annotated[list[str], AfterValidator(_backports)] = []
    assume_version: Annotated[str | None, BeforeValidator(_release)] = None
    link_gbit: Annotated[float, NUMBER] = Field(default=DEFAULT_LINK_GBIT, ge=0.001)

    def deployment(self, engines: list[Engine], *, complete: bool = True) -> Deployment:
        return Deployment(engines, complete, frozenset(self.backports), self.link_gbit)


class TlsConfig(Section):
    cert_file: File
    key_file: File

    @model_validator(mode="after")
    def _belong_together(self) -> "TlsConfig":
        tls_context(None, self.cert_file, self.key_file)
        return self


class CredentialConfig(Section):
    name: Name
    role: Annotated[Role, ANY_CASE]
    token: Secret

    @model_validator(mode="after")
    def _is_long_enough(self) -> "CredentialConfig":
        if len(self.token.value) < SHORTEST_TOKEN:
            raise ValueError(f"the token of {self.name} holds fewer than 16 characters")
        return self


def _distinct(credentials: list[CredentialConfig]) -> list[CredentialConfig]:
    names = ["admin", "webhook", *(credential.name for credential in credentials)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the name {twice[0]!r} is taken")
    if len({credential.token.value for credential in credentials}) < len(credentials):
        raise ValueError("two of them have the same token")
    return credentials


class RetentionConfig(Section):
    findings: Annotated[int, NUMBER] = Field(default=100_000, ge=100, le=10**9)
    days: Annotated[float, NUMBER] = Field(default=30, gt=0)


class GrafanaConfig(Section):
    url: Server
    token: Secret
    ca_file: CaFile | None = None


class Config(Section):
    never_blank = ("pagerduty",)

    deployment: Label = "default"
    node: Label | None = None
    listen: Address = DEFAULT_LISTEN
    # Where responders and PagerDuty reach an agent of this deployment.
    url: Server | None = None
    tls: TlsConfig | None = None
    credentials: Annotated[list[CredentialConfig], AfterValidator(_distinct)] = []
    mode: Annotated[Mode | None, ANY_CASE] = None
    engines: list[Server] = []
    router: Server | None = None
    api_key: Secret | None = None
    admin_api_key: Secret | None = None
    actions: dict[Kind, Annotated[Response, ANY_CASE]] = {}
    switch: SwitchConfig = SwitchConfig()
    fleet: FleetConfig | None = None
    pagerduty: PagerDutyConfig = PagerDutyConfig()
    grafana: GrafanaConfig | None = None
    # Below the 30 s after which an engine is silent, or systemd's watchdog restarts the agent.
    frozen_after_s: Annotated[Seconds, Field(ge=1)] = 20
    retention: RetentionConfig = RetentionConfig()
    canary: CanaryConfig = CanaryConfig()
    preflight: PreflightConfig = PreflightConfig()

    def tokens(self) -> list[Credential]:
        return [Credential(c.name, c.role, c.token.value.encode()) for c in self.credentials]

    def routers(self) -> list[str]:
        """Those that the switch acts on."""
        named = [self.router] if self.switch.routers is None else self.switch.routers
        return list(dict.fromkeys(filter(None, named)))

    def public_url(self) -> str:
        """Where a responder finds this agent."""
        return self.url or self._listen_url(dict.fromkeys(_WILDCARDS, socket.gethostname()))

    def own_url(self) -> str:
        return self._listen_url(_WILDCARDS)

    def _listen_url(self, wildcards: dict[str, str]) -> str:
        host, port = split_address(self.listen)
        host = wildcards.get(host, host)
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


class LiveConfig:
    """Read `current` each time: a reload replaces it."""

    def __init__(self, read: Callable[[], Config]) -> None:
        self.read = read
        self.current = read()
        # Why the last reload was refused.
        self.problem: str | None = None


def load(path: Path | None, flags: dict[str, Any], *, no_canary: bool = False) -> Config:
    """`flags` holds top-level settings; None and empty lists mean "not given"."""
    settings = RawSettings()
    if path:
        settings.read_file(path)
    settings.read_environment(os.environ, Config.may_be_blank)
    for name, value in flags.items():
        if value not in (None, []):
            settings.set((name,), value, "")
    if no_canary:
        settings.set(("canary", "enabled"), False, "--no-canary")
    for variable, place in _USUAL_VARIABLES.items():
        section = settings.values.get(place[0]) if place[1:] else settings.values
        is_set = isinstance(section, dict) and section.get(place[-1])
        # An engine may have no key, but a blank one for PagerDuty would cost every page.
        is_given = os.environ.get(variable, "").strip() or (place[1:] and variable in os.environ)
        if is_given and not is_set:
            settings.set(place, {"env": variable}, variable)
    try:
        return Config.model_validate(
            settings.values, context={"folder": path.parent if path else Path()}
        )
    except pydantic.ValidationError as error:
        # A misspelt key also makes the right one missing, and is the more useful to hear of.
        problem = min(error.errors(), key=lambda found: found["type"] == "missing")
        place = tuple(str(part) for part in problem["loc"] if part != "[key]")
        cause = _PLAIN_CAUSES.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
        parts = (settings.source_of(place), ".".join(place), cause)
        raise InputError(": ".join(printable(part, 1000) for part in parts if part)) from None


def mode_from_environment() -> Mode:
    """The mode while neither a setting nor an engine gives one."""
    value = os.environ.get("KVWATCH_MODE", DEFAULT_MODE.value).strip().lower()
    try:
        # Where the hooks are off, a canary should not be the first thing to disable a model.
        return Mode.OBSERVE if value == "off" else Mode(value)
    except ValueError:
        raise InputError(f"KVWATCH_MODE={value!r} is not observe, block, enforce or off") from None
