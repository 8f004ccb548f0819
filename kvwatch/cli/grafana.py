"""`kvwatch grafana`."""

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from kvwatch.cli import output
from kvwatch.core.messages import InputError

app = typer.Typer(help="Work with a Grafana server.")


@app.command()
def push(
    url: Annotated[
        str | None, typer.Option("--url", envvar="GRAFANA_URL", metavar="URL", help="The server.")
    ] = None,
    folder: Annotated[str, typer.Option(help="The folder's title.")] = "kvwatch",
    ca_file: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A private authority.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Install the dashboards, or update them. The token comes from GRAFANA_TOKEN."""
    if not url:
        raise InputError("name the Grafana server with --url or GRAFANA_URL")
    if not folder.strip():
        raise InputError("--folder must not be blank")
    # Imported here so that `kvwatch disable` does not wait for the client's libraries.
    from kvwatch.grafana.server import Grafana

    token = os.environ.get("GRAFANA_TOKEN", "").strip()
    with contextlib.closing(Grafana(url, token, ca_file)) as grafana:
        pushed = grafana.push(folder.strip())
    if as_json:
        output.as_json({"dashboards": pushed})
    else:
        output.table(["Dashboard", "Address"], (list(entry.values()) for entry in pushed))
