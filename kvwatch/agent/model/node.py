"""Who this agent is among its fleet, and the ids of what it makes."""

import hashlib
import socket
import uuid
from dataclasses import dataclass

from kvwatch.core.files import write_atomically
from kvwatch.core.folder import Folder


@dataclass(frozen=True)
class Node:
    # It belongs to the folder, as the latch does, and so outlives a change of host name.
    id: str
    name: str

    @classmethod
    def of(cls, folder: Folder, name: str | None) -> "Node":
        path = folder.private / "node-id"
        if not (path.exists() and path.read_bytes().isalnum()):
            write_atomically(path, new_id().encode(), durable=True)
        return cls(path.read_text(), name or socket.gethostname())


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def id_of(problem: str) -> str:
    """A finding's id, so that one problem is stored once however often it is seen."""
    return hashlib.sha256(problem.encode(errors="replace")).hexdigest()[:32]
