"""What the agents' canaries agree on through etcd: who has first pick of a model's lanes, and the
key of those that were given none. A claim hangs on its holder's lease, and ends with it."""

import contextlib
from urllib.parse import quote

from pydantic import Field

from kvwatch.agent.fleet.base import CanaryClaims
from kvwatch.agent.fleet.cache import EtcdCache
from kvwatch.agent.fleet.etcd_client import EtcdError
from kvwatch.agent.fleet.membership import LeaseHolder, Membership
from kvwatch.agent.model.wire import Record

_FOLDER = "canary/"
_KEY = "canary-key"


class _Key(Record):
    hex: str = Field(repr=False, pattern=r"^([0-9a-f]{2}){32}$")


class LeasedClaims(CanaryClaims):
    def __init__(self, cache: EtcdCache, membership: Membership) -> None:
        self._cache = cache
        self._membership = membership
        self._wanted: set[str] = set()

    def claim(self, model: str, *, displace: bool = False) -> bool:
        cache, membership, name = self._cache, self._membership, _name(model)
        self._wanted.add(name)
        # etcd may then have given the claim to another agent without a word.
        if cache.problem or membership.may_have_lapsed:
            return False
        entry = cache.entry(name)
        if entry is None or (displace and not membership.holds(name)):
            with contextlib.suppress(EtcdError):
                cache.swap(
                    name, entry.revision if entry else 0, membership.holder, membership.lease
                )
        return membership.holds(name)

    def runner(self, model: str) -> str | None:
        holder = self._cache.read(_name(model), LeaseHolder)
        return holder.node if holder else None

    def release_idle(self) -> None:
        wanted, self._wanted = self._wanted, set()
        for name in self._cache.under(_FOLDER):
            if name not in wanted and self._membership.holds(name) and not self._cache.problem:
                with contextlib.suppress(EtcdError):
                    self._cache.delete(name)

    def agree_on_key(self, own: bytes) -> bytes:
        """The first key that was offered holds. Without etcd, it is `own`."""
        cache = self._cache
        if not cache.problem and cache.entry(_KEY) is None:
            with contextlib.suppress(EtcdError):
                cache.swap(_KEY, 0, _Key(hex=own.hex()))
        agreed = cache.read(_KEY, _Key)
        return bytes.fromhex(agreed.hex) if agreed else own


def _name(model: str) -> str:
    return _FOLDER + quote(model, safe="")
