"""Turns a file or standard input into text, in bounded memory."""

import contextlib
import gzip
import io
import itertools
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

import webencodings

from kvwatch.core.messages import InputError

STANDARD_INPUT = "-"
DEFAULT_ENCODING = "utf-8"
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
# ASCII in UTF-16 or UTF-32, read as if its characters were narrower.
_PADDED_WITH_ZEROS = re.compile(r"\0{0,3}(?:[^\0]{1,8}\0{1,3}){8}")
_JSON = re.compile(r'\s*(\[\s*)*[\[{]\s*"')
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_ESCAPE = re.compile(r"\\[\\x]")

# Gets the share of the file that has been read, or None for a pipe.
Progress = Callable[[float | None], None]


class CutShortError(InputError):
    """The file is damaged from some point on. Every line before that point has been given."""


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def text(
    path: str, progress: Progress = lambda share: None, encoding: str = DEFAULT_ENCODING
) -> Iterator[str]:
    """Blocks of text. A byte-order mark overrides `encoding`; a bad byte shows as `\\xNN`."""
    if not (encoding.isascii() and webencodings.lookup(encoding)):
        raise InputError(
            f"--encoding {encoding!a} is not known; give one such as windows-1252 or shift_jis"
        )
    blocks, _ = webencodings.iter_decode(_bytes(path, progress), encoding, "backslashreplace")
    head = next(blocks, "")
    if _PADDED_WITH_ZEROS.match(head):
        raise InputError(
            f"{display_name(path)} is not {encoding} text: save it as UTF-8, or for UTF-16 without"
            " a byte-order mark give --encoding utf-16le or utf-16be"
        )
    yield head
    yield from blocks


def lines(
    path: str, progress: Progress = lambda share: None, encoding: str = DEFAULT_ENCODING
) -> Iterator[str]:
    """Lines of `text`. They end at LF, CRLF or CR, and keep their ending."""
    blocks = whole_lines(display_name(path), text(path, progress, encoding))
    return itertools.chain.from_iterable(io.StringIO(block, newline="") for block in blocks)


def for_json(written: str) -> str:
    """JSON has no `\\xNN`. With its backslash doubled, it parses to the same visible escape."""
    if "\\x" not in written:
        return written
    return _ESCAPE.sub(lambda escape: "\\\\x" if escape[0] == "\\x" else escape[0], written)


def without_colour(line: str) -> str:
    return _COLOUR.sub("", line) if "\x1b" in line else line


def whole_lines(
    name: str, blocks: Iterator[str], split_json_after: int = MAX_LINE_CHARS
) -> Iterator[str]:
    """Blocks that end at a line's end, but for a line of JSON that is over `split_json_after`."""
    unfinished: list[str] = []
    length, is_split = 0, False
    for block in blocks:
        # A final CR may be the first half of a CRLF.
        end = max(block.rfind("\n"), block.rfind("\r", 0, -1)) + 1
        if end:
            yield "".join([*unfinished, block[:end]])
            unfinished, length, is_split = [], 0, False
        if rest := block[end:]:
            unfinished.append(rest)
        length += len(rest)
        if length > MAX_LINE_CHARS:
            raise InputError(f"{name} has a line longer than the limit of 64 Mi characters")
        if is_split or (length > split_json_after and _JSON.match("".join(unfinished[:9])[:99])):
            yield "".join(unfinished)
            unfinished, length, is_split = [], 0, True
    yield "".join(unfinished)


def _bytes(path: str, progress: Progress) -> Iterator[bytes]:
    name = display_name(path)
    try:
        with _open(path) as file:
            size = os.fstat(file.fileno()).st_size if file.seekable() else 0
            buffered = cast(io.BufferedReader, file)
            head = buffered.peek(8)
            for magic, what in _UNSUPPORTED.items():
                if head.startswith(magic):
                    raise InputError(f"{name} is {what}; give plain or gzipped text")
            source = gzip.GzipFile(fileobj=file) if head.startswith(_GZIP) else buffered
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
