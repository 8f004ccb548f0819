"""The agent's tokens: made on first start, and readable by their owner only."""

import hmac
import os
import secrets
from pathlib import Path

from kvwatch.core.errors import InputError
from kvwatch.core.files import write_atomically
from kvwatch.core.folder import Folder

ADMIN = "admin"
# For Alertmanager. It can disable a model, and nothing else.
WEBHOOK = "webhook"
_SHORTEST_TOKEN = 16


def token_path(folder: Folder, name: str) -> Path:
    return folder.private / f"{name}-token"


def make_private_folder(folder: Folder) -> None:
    folder.private.mkdir(mode=0o700, exist_ok=True)
    # Whoever owns it could have chosen the tokens.
    if folder.private.lstat().st_uid != os.geteuid():
        raise InputError(f"{folder.private} belongs to another user; run the agent as its owner")
    folder.private.chmod(0o700)


class Token:
    def __init__(self, folder: Folder, name: str) -> None:
        path = token_path(folder, name)
        if not path.exists():
            secret = f"{secrets.token_urlsafe(32)}\n".encode()
            write_atomically(path, secret, durable=True, mode=0o600)
        self._secret = path.read_bytes().strip()
        if len(self._secret) < _SHORTEST_TOKEN:
            raise InputError(f"{path} holds fewer than 16 characters; delete it to get a new token")

    def opens(self, authorization: str | None) -> bool:
        scheme, _, offered = (authorization or "").partition(" ")
        matches = hmac.compare_digest(offered.strip().encode(), self._secret)
        return matches and scheme.lower() == "bearer"
