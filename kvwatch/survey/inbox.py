"""Reads the records that the hooks leave in the shared folder."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from kvwatch.core import records
from kvwatch.core.errors import FormatError
from kvwatch.core.files import read_bounded
from kvwatch.core.findings import Finding
from kvwatch.core.folder import Folder
from kvwatch.core.reports import EngineReport, Shutdown

MAX_RECORD_BYTES = 1 << 20
Record = TypeVar("Record")


_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def read(path: Path, kind: type[Record]) -> Record:
    return parse(read_bounded(path, MAX_RECORD_BYTES), kind)


def parse(content: bytes, kind: type[Record]) -> Record:
    if len(content) > MAX_RECORD_BYTES:
        raise FormatError("it is larger than the limit of 1 MiB")
    try:
        record: Record = _adapter(kind).validate_python(records.decode(content))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise FormatError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    return record


def was_stopped(folder: Folder, report: EngineReport) -> bool:
    with contextlib.suppress(OSError, FormatError):
        return read(folder.shutdown(report.facts.engine), Shutdown).time >= report.started
    return False


def names_in(folder: Path) -> list[str]:
    """Far cheaper than a glob, for folders that are listed several times a second."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def spooled(folder: Folder) -> Iterator[tuple[Path, Finding | Exception]]:
    """Oldest first. The caller removes each file once it has stored the finding."""
    spool = folder.spool
    for path in (spool / name for name in sorted(names_in(spool)) if name.endswith(".json")):
        try:
            yield path, read(path, Finding)
        except (OSError, FormatError) as error:
            yield path, error
