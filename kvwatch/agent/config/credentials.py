"""Named tokens. Two are made on first start, readable by their owner only."""

import hmac
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kvwatch.core.folder import Folder, write_atomically
from kvwatch.core.messages import InputError

ADMIN = "admin"
# For Alertmanager and PagerDuty's button. It can disable a model, and nothing else.
WEBHOOK = "webhook"
SHORTEST_TOKEN = 16
Role = Literal["read", "disable", "admin"]


@dataclass(frozen=True)
class Credential:
    name: str
    role: Role
    token: bytes = field(repr=False)

    def may(self, role: Role) -> bool:
        return self.role in (role, "admin")


def token_path(folder: Folder, name: str) -> Path:
    return folder.private / f"{name}-token"


def make_private_folder(folder: Folder) -> None:
    folder.private.mkdir(mode=0o700, exist_ok=True)
    # Whoever owns it could have chosen the tokens.
    if folder.private.lstat().st_uid != os.geteuid():
        raise InputError(f"{folder.private} belongs to another user; run the agent as its owner")
    folder.private.chmod(0o700)


class Keyring:
    def __init__(self, folder: Folder, configured: Iterable[Credential]) -> None:
        self._folder = folder
        self.load(configured)

    def load(self, configured: Iterable[Credential]) -> None:
        """Reads the agent's own two again as well."""
        self._all = [
            Credential(ADMIN, "admin", _own_token(self._folder, ADMIN)),
            Credential(WEBHOOK, "disable", _own_token(self._folder, WEBHOOK)),
            *configured,
        ]

    def find(self, token: bytes) -> Credential | None:
        matches = [known for known in self._all if hmac.compare_digest(token, known.token)]
        return matches[0] if matches else None

    def for_disabling(self) -> Credential:
        """A configured one where there is any, because other agents know it too."""
        return [known for known in self._all if known.role == "disable"][-1]


def _own_token(folder: Folder, name: str) -> bytes:
    path = token_path(folder, name)
    if not path.exists():
        write_atomically(path, f"{secrets.token_urlsafe(32)}\n".encode(), durable=True, mode=0o600)
    token = path.read_bytes().strip()
    if len(token) < SHORTEST_TOKEN:
        raise InputError(f"{path} holds fewer than 16 characters; delete it to get a new token")
    return token
