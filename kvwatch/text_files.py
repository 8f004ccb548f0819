"""Small files in which every character matters: secrets and settings."""

from pathlib import Path

import webencodings

from kvwatch.core.folder import read_bounded
from kvwatch.core.messages import InputError

_MAX_SECRET_BYTES = 4096


def decode(content: bytes, name: str) -> str:
    """UTF-8, unless a byte-order mark says UTF-16. The error quotes nothing of `content`."""
    try:
        text: str = webencodings.decode(content, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise InputError(
            f"{name}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{name} holds zero bytes, so it is not text; save it as UTF-8")
    return text


def read_secret(path: Path) -> str:
    """A key or token, without the space around it."""
    content = read_bounded(path, _MAX_SECRET_BYTES)
    if len(content) > _MAX_SECRET_BYTES:
        raise InputError(f"{path} is larger than a secret's limit of 4 KiB")
    return decode(content, str(path)).strip()
