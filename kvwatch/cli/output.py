"""Terminal output. Every value is shown as text, never as markup or escape codes."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TextIO

import typer

from kvwatch.core.messages import one_line

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Encoding = Annotated[
    str, typer.Option(help="Of files without a byte-order mark, such as windows-1252.")
]
_STYLES = dict.fromkeys(
    ["disabled", "silent", "leak", "anomaly", "fail", "failed", "lost"], "bold red"
)
_PIPE_WIDTH = 200


def say(text: str) -> None:
    print(_plain(text), flush=True)


def note(text: str) -> None:
    """For progress and warnings, which stay out of piped results."""
    print(_plain(text), file=sys.stderr, flush=True)


def as_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def in_utf8() -> TextIO:
    """Standard output, where it is a file for others, whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    return sys.stdout


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Imported here, as the agent prints no table and would keep it in memory.
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD)
    for row in rows:
        grid.add_row(*(Text(_plain(str(cell)), _STYLES.get(str(cell), "")) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(grid)


def _plain(text: str) -> str:
    return "\n".join(map(one_line, text.split("\n")))
