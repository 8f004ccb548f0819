"""Finds the deployment's canary key, and hands it to this node's engines."""

import contextlib
import hashlib
import hmac
import os
import secrets
from pathlib import Path

from kvwatch.core import records
from kvwatch.core.folder import Folder, write_atomically
from kvwatch.core.markers import CanaryKey
from kvwatch.core.messages import FormatError, InputError
from kvwatch.text_files import read_secret

VARIABLE = "KVWATCH_CANARY_KEY"
SHORTEST = 32


def find(folder: Folder, file: Path | None = None) -> bytes:
    """The key in `file`, else in the variable, else this node's own, else a new one."""
    text, source = os.environ.get(VARIABLE, "").strip(), VARIABLE
    if file:
        text, source = _read(file), str(file)
    if file or text:
        if len(text) < SHORTEST:
            raise InputError(f"{source} must hold at least {SHORTEST} characters")
        try:
            return hashlib.sha256(text.encode()).digest()
        except UnicodeEncodeError:
            raise InputError(f"{source} is not valid UTF-8") from None
    with contextlib.suppress(OSError, FormatError):
        return CanaryKey.decode(folder.canary_key.read_bytes())
    return secrets.token_bytes(32)


def is_given(file: Path | None) -> bool:
    return bool(file or os.environ.get(VARIABLE, "").strip())


def identify(key: bytes) -> str:
    return hmac.digest(key, b"the key's id", "sha256").hex()[:8]


def share(folder: Folder, key: bytes) -> None:
    """The engines may run as another user of the folder's group."""
    content = records.encode(CanaryKey(key.hex()))
    with contextlib.suppress(OSError):
        if folder.canary_key.read_bytes() == content:
            return
    write_atomically(folder.canary_key, content, durable=True, mode=0o640)


def _read(file: Path) -> str:
    try:
        return read_secret(file)
    except OSError as error:
        raise InputError(f"cannot read the canary key in {file}: {error.strerror}") from error
