"""Tells a file's format, and has it read."""

import itertools
from collections.abc import Iterator, Mapping

from kvwatch.audit import tables
from kvwatch.audit.exposure import Exposure
from kvwatch.audit.fields import TOKENS, Fields
from kvwatch.audit.line_logs import LineLog
from kvwatch.core.errors import InputError
from kvwatch.logs import files

_HEADER_WITHIN_LINES = 50


def scan(
    path: str,
    exposure: Exposure,
    columns: Mapping[str, str],
    progress: files.Progress = lambda share: None,
    encoding: str = files.DEFAULT_ENCODING,
) -> None:
    """Add one file's records. A file with lines but no record is an error, never a clean result."""
    name, finder = files.display_name(path), Fields(columns)
    records, unreadable = exposure.records, exposure.unreadable
    damage: list[files.CutShortError] = []
    lines = _until_damage(files.lines(path, progress, encoding), damage)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if header := tables.find_header(head, finder):
        tables.read(itertools.chain(head[header.line :], lines), header, finder, exposure, name)
    else:
        LineLog(finder, exposure, name).read(itertools.chain(head, lines))

    # A log that was rotated before its first request is empty, not wrong.
    empty = exposure.unreadable == unreadable and (header or not "".join(head).strip())
    if exposure.records == records and damage:
        raise damage[0]
    if exposure.records == records and not empty:
        wanted = repr(columns[TOKENS]) if TOKENS in columns else "a prompt token count"
        raise InputError(
            f"{name} has no record with {wanted}."
            " Give CSV, JSON with one record a line, or SGLang's --log-requests output, and name"
            " an unusual column with --column prompt_tokens=NAME"
        )
    if damage:
        exposure.cannot_read(name, 0, "the gzip file is damaged, and its rest is lost")


def _until_damage(lines: Iterator[str], damage: list[files.CutShortError]) -> Iterator[str]:
    try:
        yield from lines
    except files.CutShortError as error:
        damage.append(error)
