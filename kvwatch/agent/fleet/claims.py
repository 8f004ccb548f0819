"""What the agents' canaries agree on through etcd: who has first pick of a model's lanes, and the
key of those that were given none. A claim hangs on its holder's lease, and ends with it."""

import contextlib
from urllib.parse import quote

from pydantic import Field

from kvwatch.agent.fleet.etcd import EtcdError
from kvwatch.agent.fleet.mirror import Mirror
from kvwatch.agent.fleet.presence import Holder, Presence
from kvwatch.agent.wire import Record

_FOLDER = "canary/"
_KEY = "canary-key"


class _Key(Record):
    hex: str = Field(repr=False, pattern=r"^([0-9a-f]{2}){32}$")


class CanaryClaims:
    def __init__(self, mirror: Mirror, presence: Presence) -> None:
        self._mirror = mirror
        self._presence = presence
        self._wanted: set[str] = set()

    def claim(self, model: str, *, displace: bool = False) -> bool:
        """With `displace`, it is taken from whoever holds it."""
        mirror, presence, name = self._mirror, self._presence, _name(model)
        self._wanted.add(name)
        # etcd may then have given the claim to another agent without a word.
        if mirror.problem or presence.may_have_lapsed:
            return False
        entry = mirror.entry(name)
        if entry is None or (displace and not presence.holds(name)):
            with contextlib.suppress(EtcdError):
                mirror.swap(name, entry.revision if entry else 0, presence.holder, presence.lease)
        return presence.holds(name)

    def runner(self, model: str) -> str | None:
        holder = self._mirror.read(_name(model), Holder)
        return holder.node if holder else None

    def release_idle(self) -> None:
        wanted, self._wanted = self._wanted, set()
        for name in self._mirror.under(_FOLDER):
            if name not in wanted and self._presence.holds(name) and not self._mirror.problem:
                with contextlib.suppress(EtcdError):
                    self._mirror.delete(name)

    def agree_on_key(self, own: bytes) -> bytes:
        """The first key that was offered holds. Without etcd, it is `own`."""
        mirror = self._mirror
        if not mirror.problem and mirror.entry(_KEY) is None:
            with contextlib.suppress(EtcdError):
                mirror.swap(_KEY, 0, _Key(hex=own.hex()))
        agreed = mirror.read(_KEY, _Key)
        return bytes.fromhex(agreed.hex) if agreed else own


def _name(model: str) -> str:
    return _FOLDER + quote(model, safe="")
