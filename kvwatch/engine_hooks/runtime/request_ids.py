"""Binds output to one incarnation of a request id, and carries the tenant along with the id.

A client chooses its id, and an engine routes output by nothing else. So an id that was used before
goes to the scheduler under an alias, and what still comes for an earlier request finds nobody.
"""

import collections
import re
import secrets

from kvwatch.core.messages import printable

_MARK = "~kvwatch~"
_ALIAS = re.compile(rf"(.*){_MARK}[0-9a-f]{{12}}((?:[0-9a-f]{{2}})*)", re.DOTALL)
# An id is known as used while it is among this many of the latest, by their start or stray output.
REMEMBERED_IDS = 65_536


def alias(request_id: str, tenant: str | None = None) -> str:
    """It begins with the id, so that an abort of that id still matches it."""
    return f"{request_id}{_MARK}{secrets.token_hex(6)}{printable(tenant or '').encode().hex()}"


def split(name: str) -> tuple[str, str | None]:
    """The client's id and its tenant, from whatever name the scheduler has."""
    if _MARK not in name or not (match := _ALIAS.fullmatch(name)):
        return name, None
    return match[1], printable(bytes.fromhex(match[2]).decode(errors="replace")) or None


class UsedIds:
    def __init__(self) -> None:
        # Hashes, as a client's ids may be long.
        self._latest = collections.OrderedDict[int, None]()

    def use(self, request_id: str) -> bool:
        """Returns whether it needs an alias."""
        key = hash(request_id)
        was_used, self._latest[key] = key in self._latest, None
        self._latest.move_to_end(key)
        if len(self._latest) > REMEMBERED_IDS:
            self._latest.popitem(last=False)
        return was_used or _MARK in request_id
