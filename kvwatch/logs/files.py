"""Turns a file or standard input into lines, whatever its encoding, in bounded memory."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from kvwatch.core.errors import InputError

STANDARD_INPUT = "-"
MAX_LINE_CHARS = 64 << 20
_BLOCK_BYTES = 1 << 18
_GZIP = b"\x1f\x8b"
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip or Excel file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\x00": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"PAR1": "a Parquet file",
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_AS_WINDOWS_TEXT = "kvwatch-cp1252"

# Gets the share of the file that has been read, or None for a pipe.
Progress = Callable[[float | None], None]


class CutShortError(InputError):
    """The file is damaged from some point on. Every line before that point has been given."""


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS_TEXT, _as_windows_text)


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def lines(path: str, progress: Progress = lambda share: None) -> Iterator[str]:
    """Lines end at LF, CRLF or CR, and keep their ending."""
    blocks = _whole_lines(display_name(path), _text(path, progress))
    return itertools.chain.from_iterable(io.StringIO(block, newline="") for block in blocks)


def _whole_lines(name: str, blocks: Iterator[str]) -> Iterator[str]:
    unfinished: list[str] = []
    length = 0
    for block in blocks:
        # A final CR may be the first half of a CRLF.
        end = max(block.rfind("\n"), block.rfind("\r", 0, -1)) + 1
        if end:
            yield "".join([*unfinished, block[:end]])
            unfinished, length = [], 0
        unfinished.append(block[end:])
        length += len(block) - end
        if length > MAX_LINE_CHARS:
            raise InputError(f"{name} has a line longer than the limit of 64 Mi characters")
    yield "".join(unfinished)


def _text(path: str, progress: Progress) -> Iterator[str]:
    blocks = _bytes(path, progress)
    head = b""
    while len(head) < 8 and (block := next(blocks, b"")):
        head += block
    for magic, what in _UNSUPPORTED.items():
        if head.startswith(magic):
            raise InputError(f"{display_name(path)} is {what}; give plain or gzipped text")
    encoding = _encoding(head)
    errors = _AS_WINDOWS_TEXT if encoding == "utf-8-sig" else "replace"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    yield from map(decoder.decode, itertools.chain([head], blocks))
    yield decoder.decode(b"", final=True)


def _encoding(head: bytes) -> str:
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    # Unmarked UTF-16 shows in the zero byte of each ASCII character.
    even, odd = head[0:400:2].count(0), head[1:400:2].count(0)
    if abs(even - odd) > min(len(head), 400) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def _bytes(path: str, progress: Progress) -> Iterator[bytes]:
    name = display_name(path)
    try:
        with _open(path) as file:
            size = os.fstat(file.fileno()).st_size if file.seekable() else 0
            buffered = cast(io.BufferedReader, file)
            source = gzip.GzipFile(fileobj=file) if buffered.peek(2)[:2] == _GZIP else buffered
            while block := source.read1(_BLOCK_BYTES):
                progress(file.tell() / size if size else None)
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CutShortError(f"{name} is a damaged or unfinished gzip file") from error
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error


def _open(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if path == STANDARD_INPUT:
        return contextlib.nullcontext(sys.stdin.buffer)
    return Path(path).open("rb")
