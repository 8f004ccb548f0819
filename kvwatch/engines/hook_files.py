"""Reads the records that the hooks leave in the shared folder."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from kvwatch.core import documents, records
from kvwatch.core.errors import FormatError
from kvwatch.core.files import read_bounded
from kvwatch.core.folder import Folder
from kvwatch.core.reports import EngineReport, Shutdown
from kvwatch.core.text import printable

MAX_RECORD_BYTES = 1 << 20
_TIMES = ("time", "started")
_YEAR_10000 = 253_402_300_800
Record = TypeVar("Record")
_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def read(path: Path, kind: type[Record]) -> Record:
    return parse(read_bounded(path, MAX_RECORD_BYTES), kind)


def parse(content: bytes, kind: type[Record]) -> Record:
    if len(content) > MAX_RECORD_BYTES:
        raise FormatError("it is larger than the limit of 1 MiB")
    return decode(content, kind)


def decode(content: bytes, kind: type[Record]) -> Record:
    """Any record in the versioned envelope, of any size."""
    adapter = _adapter(kind)
    try:
        record: Record = adapter.validate_python(records.decode(content))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = printable(".".join(map(str, problem["loc"])))
        raise FormatError(f"{place}: {problem['msg']}") from None
    # pydantic makes numbers of text, such as "inf".
    for name, value in adapter.dump_python(record).items():
        if documents.sanitize(value) != value or (name in _TIMES and not 0 <= value < _YEAR_10000):
            raise FormatError(f"{name}: a number is out of range")
    return record


def shutdown_of(folder: Folder, engine: str) -> Shutdown | None:
    with contextlib.suppress(OSError, FormatError):
        return read(folder.shutdown(engine), Shutdown)
    return None


def was_stopped(folder: Folder, report: EngineReport) -> bool:
    word = shutdown_of(folder, report.facts.engine)
    return word is not None and word.time >= report.started


def names_in(folder: Path) -> list[str]:
    """Far cheaper than a glob, for folders that are listed several times a second."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
