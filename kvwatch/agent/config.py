"""The agent's settings. Every one has a default, and flags override the file."""

from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from kvwatch.agent.canary_config import CanaryConfig
from kvwatch.agent.policy import Action
from kvwatch.agent.sections import NUMBER, Section
from kvwatch.core.errors import InputError
from kvwatch.core.findings import Kind
from kvwatch.core.modes import Mode
from kvwatch.preflight import build
from kvwatch.preflight.results import DEFAULT_LINK_GBIT
from kvwatch.survey import versions
from kvwatch.survey.client import base_url

DEFAULT_LISTEN = "127.0.0.1:19710"
MAX_FILE_BYTES = 1 << 20


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not HOST:PORT, such as {DEFAULT_LISTEN}")
    return host.strip("[]"), int(port)


def _address(text: str) -> str:
    split_address(text)
    return text.strip()


def _url(text: str) -> str:
    try:
        return base_url(text)
    except InputError as error:
        raise ValueError(str(error)) from error


def _backports(names: list[str]) -> list[str]:
    try:
        return sorted(build.backports(names))
    except InputError as error:
        raise ValueError(str(error)) from error


def _release(version: object) -> object:
    # YAML reads 1.0 as a number.
    text = str(version) if isinstance(version, float) else version
    if isinstance(text, str) and not versions.parse(text):
        raise ValueError("it must be a release, such as 0.5.22")
    return text


class PreflightConfig(Section):
    backports: Annotated[list[str], AfterValidator(_backports)] = []
    assume_version: Annotated[str | None, BeforeValidator(_release)] = None
    link_gbit: Annotated[float, NUMBER] = Field(default=DEFAULT_LINK_GBIT, ge=0.001)


class Config(Section):
    deployment: str = Field(default="default", min_length=1, max_length=200)
    listen: Annotated[str, AfterValidator(_address)] = DEFAULT_LISTEN
    mode: Mode | None = None
    engines: list[Annotated[str, AfterValidator(_url)]] = []
    router: Annotated[str, AfterValidator(_url)] | None = None
    actions: dict[Kind, Action] = {}
    canary: CanaryConfig = CanaryConfig()
    preflight: PreflightConfig = PreflightConfig()


def load(path: Path | None, flags: dict[str, Any], *, no_canary: bool = False) -> Config:
    """`flags` holds top-level settings; None and empty lists mean "not given"."""
    settings, lines = _read(path) if path else ({}, {})
    given = {name: value for name, value in flags.items() if value}
    try:
        config = Config.model_validate(settings | given)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = tuple(str(part) for part in problem["loc"] if part != "[key]")
        known = problem["type"] != "extra_forbidden"
        cause = problem["msg"].removeprefix("Value error, ") if known else "no such setting"
        where = (
            "" if place[0] in given else f"{path}, line {lines.get(place) or lines[place[:1]]}: "
        )
        raise InputError(f"{where}{'.'.join(place)}: {cause}") from None
    if no_canary:
        canary = config.canary.model_copy(update={"enabled": False})
        return config.model_copy(update={"canary": canary})
    return config


def _read(path: Path) -> tuple[dict[str, Any], dict[tuple[str, ...], int]]:
    """Return the file's settings, and the line of each key."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 MiB")
        settings, tree = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if settings is None:
        return {}, {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings such as `mode: observe`")

    lines: dict[tuple[str, ...], int] = {}

    def index(node: yaml.Node | None, prefix: tuple[str, ...]) -> None:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            place, line = (*prefix, str(key.value)), key.start_mark.line + 1
            if place in lines:
                raise InputError(f"{path}, line {line}: {'.'.join(place)} is set twice")
            if key.tag != "tag:yaml.org,2002:str":
                raise InputError(f"{path}, line {line}: {'.'.join(place)}: no such setting")
            lines[place] = line
            if not prefix:
                index(value, place)

    index(tree, ())
    # A key with nothing under it, as when its entries are commented out, keeps its default.
    empty = {name for name, value in settings.items() if value is None} & {*Config.model_fields}
    return {name: value for name, value in settings.items() if name not in empty}, lines
