"""Writes CSV that is safe to open, whatever clients have put into its cells."""

import csv
from collections.abc import Iterable
from typing import TextIO

from kvwatch.core.messages import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def write(out: TextIO, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    """Keeps a spreadsheet from running a tenant's name as a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell, len(cell))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
