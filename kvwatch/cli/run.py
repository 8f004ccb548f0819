"""`kvwatch run`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from kvwatch.core.folder import Folder
from kvwatch.core.modes import Mode


def run(
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    engine: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An engine to read limits from.")
    ] = None,
    router: Annotated[
        str | None, typer.Option(metavar="URL", help="The router that the canary goes through.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:19710.")
    ] = None,
    mode: Annotated[Mode | None, typer.Option(help="Default: the mode last set.")] = None,
    no_canary: Annotated[bool, typer.Option("--no-canary", help="Send no probes.")] = False,
) -> None:
    """Run the agent on the folder KVWATCH_DIR."""
    # Imported here so that `kvwatch disable` does not wait for the server's libraries.
    from kvwatch.agent import daemon
    from kvwatch.agent.config import load

    flags = {"engines": engine, "router": router, "listen": listen, "mode": mode}
    settings = load(config, flags, no_canary=no_canary)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kvwatch").setLevel(logging.INFO)
    daemon.run(settings, Folder.from_environment())
