"""`kvwatch run`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from kvwatch.cli import output
from kvwatch.core.control import Mode
from kvwatch.core.folder import Folder
from kvwatch.core.messages import InputError
from kvwatch.telemetry import log_format
from kvwatch.telemetry.log_format import LogFormat


def run(
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    engine: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An engine to read limits from.")
    ] = None,
    router: Annotated[
        str | None, typer.Option(metavar="URL", help="The router, for the canary and the switch.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:19710.")
    ] = None,
    mode: Annotated[Mode | None, typer.Option(help="Default: the mode last set.")] = None,
    no_canary: Annotated[bool, typer.Option("--no-canary", help="Send no probes.")] = False,
    logs: Annotated[
        LogFormat, typer.Option("--log-format", envvar="KVWATCH_LOG_FORMAT", help="Of the log.")
    ] = LogFormat.TEXT,
    check_config: Annotated[
        bool, typer.Option("--check-config", help="Check the settings, start nothing, and exit.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="With --check-config, print the settings as read.")
    ] = False,
) -> None:
    """Run the agent on the folder KVWATCH_DIR. SIGHUP reloads its settings."""
    # Imported here so that `kvwatch disable` does not wait for the server's libraries.
    from kvwatch.agent.config.schema import load, mode_from_environment

    flags = {"engines": engine, "router": router, "listen": listen, "mode": mode}
    read_config = functools.partial(load, config and config.absolute(), flags, no_canary=no_canary)
    if check_config:
        mode_from_environment()
        # A webhook's address may be a secret. Other secrets show only where they come from.
        shown = read_config().model_dump(
            mode="json", exclude={"switch": {"webhooks": {"__all__": {"url"}}}}
        )
        if as_json:
            output.as_json(shown)
        else:
            output.say("The settings are valid.")
        return
    if as_json:
        raise InputError("--json goes with --check-config")
    from kvwatch.agent import daemon

    log_format.set_up(logs)
    daemon.run(read_config, Folder.from_environment())
