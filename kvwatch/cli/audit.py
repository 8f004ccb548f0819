"""`kvwatch audit`."""

import contextlib
import itertools
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from kvwatch.audit import fields, report
from kvwatch.audit.exposure import Exposure
from kvwatch.audit.scan import scan
from kvwatch.audit.scope import Scope
from kvwatch.audit.values import DateOrder
from kvwatch.canary import keys
from kvwatch.cli import output
from kvwatch.core.folder import Folder
from kvwatch.core.messages import InputError
from kvwatch.logs import files

_TABLE_ROWS = 200
_PROGRESS_EVERY_S = 2.0
_NOT_LOGGED = "(not logged)"


def audit(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Request logs, plain or gzipped; - for stdin."),
    ],
    limit: Annotated[
        int, typer.Option(min=1, help="The longest prompt that prefill could take, in tokens.")
    ],
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this model's requests; * matches any text."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only requests from then on.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only requests up to then, inclusive.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=NAME", help="Where a field is, such as tenant=account.id."),
    ] = None,
    date_order: Annotated[
        DateOrder | None, typer.Option(help="How to read a date such as 01/09/2026.")
    ] = None,
    encoding: output.Encoding = files.DEFAULT_ENCODING,
    key_file: Annotated[
        Path | None,
        typer.Option(
            help="The canary's key, to confirm its probes. Default: KVWATCH_CANARY_KEY, then this"
            " node's key."
        ),
    ] = None,
    as_json: output.AsJson = False,
    as_csv: output.AsCsv = False,
) -> None:
    """List past responses with prompts over a limit. Exits 0 if none, 1 if some, 3 if unsure."""
    if as_json and as_csv:
        raise InputError("choose one of --json and --csv")
    columns = fields.parse_columns(column or ())
    scope = Scope(model or (), since, until, date_order)
    key = keys.find(Folder.from_environment(), key_file)
    with contextlib.closing(Exposure(limit, scope, key)) as exposure:
        try:
            for path in dict.fromkeys(paths):
                scan(path, exposure, columns, _progress(path, exposure), encoding)
        except OSError as error:
            raise InputError(f"cannot keep the results in TMPDIR: {error.strerror}") from error
        exposure.finish()
        if exposure.is_whole and not exposure.records:
            raise InputError(_why_none(exposure))
        if as_json:
            report.write_json(exposure, sys.stdout)
        elif as_csv:
            report.write_csv(exposure, output.in_utf8())
            output.note(report.in_words(exposure))
        else:
            _show(exposure)
            output.say(report.in_words(exposure))
        raise typer.Exit(report.exit_status(exposure))


def _why_none(exposure: Exposure) -> str:
    if not exposure.left_out:
        return "the logs hold no request, so they cannot show that none leaked"
    models = ", ".join(sorted(exposure.other_models))
    others = f"; their models include {models}" if models else ""
    return f"none of the logs' {exposure.left_out} requests is of that model and time{others}"


def _progress(path: str, exposure: Exposure) -> files.Progress:
    due = time.monotonic() + _PROGRESS_EVERY_S

    def show(share: float | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_EVERY_S
            done = "" if share is None else f" {share:.0%} read,"
            output.note(f"{files.display_name(path)}:{done} {exposure.count} found so far")

    return show


def _show(exposure: Exposure) -> None:
    if not exposure.count:
        return
    output.table(
        ["Time", "Tenant", "Request", "Model", "Prompt tokens", "Where"],
        [
            (
                r.time or "",
                r.tenant or "",
                r.request_id or "",
                r.model or "",
                r.prompt_tokens,
                f"{r.file}:{r.line} {r.item}".rstrip(),
            )
            for r in itertools.islice(exposure.responses(), _TABLE_ROWS)
        ],
    )
    tenants = exposure.tenants.most_common(_TABLE_ROWS)
    output.table(["Tenant", "Responses"], [(name or _NOT_LOGGED, n) for name, n in tenants])
    if exposure.count > _TABLE_ROWS:
        output.say(f"The tables stop at {_TABLE_ROWS} rows; --csv and --json list everything.")
