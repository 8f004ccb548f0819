"""What hangs on this agent's lease in etcd: its place in the roster, and its canary's claims."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from pydantic import Field

from kvwatch.agent.fleet.base import CanaryClaims
from kvwatch.agent.fleet.cache import EtcdCache
from kvwatch.agent.fleet.etcd_client import EtcdError
from kvwatch.agent.model.members import LEFT, LIVE, LOST, Member, Peer
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.wire import Record, changed

# Long enough for a restart, and for someone to notice a node that vanished.
_FORGET_AFTER_S = {LEFT: 300.0, LOST: 3600.0}
_FOLDER = "canary/"
_KEY = "canary-key"


class LeaseHolder(Record):
    """The value of a key that hangs on a lease."""

    node: str


@dataclass(eq=False)
class Membership:
    cache: EtcdCache
    node: Node
    lease_s: int
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.lease: str | None = None
        self.holder = LeaseHolder(node=self.node.name)
        # Why etcd takes no writes from this agent.
        self.problem: str | None = None
        self._renewed = float("-inf")
        self._gone_since: dict[str, float] = {}
        self._lock = threading.Lock()
        self._has_left = False

    @property
    def may_have_lapsed(self) -> bool:
        return self.clock() - self._renewed >= self.lease_s

    def holds(self, name: str) -> bool:
        entry = self.cache.entry(name)
        return bool(entry and self.lease and entry.lease == self.lease)

    def announce(self, member: Member) -> None:
        cache, alive, described = self.cache, f"alive/{member.id}", f"nodes/{member.id}"
        with self._lock:
            if self._has_left:
                return
            try:
                self._renew()
                if not self.holds(alive):
                    cache.put(alive, self.holder, self.lease)
                if cache.read(described, Member) != member:
                    cache.put(described, member)
                self.problem = None
            except EtcdError as error:
                self.problem = str(error)

    def leave(self, member: Member) -> None:
        with self._lock, contextlib.suppress(EtcdError):
            self._has_left = True
            if self.lease:
                self.cache.put(f"nodes/{member.id}", changed(member, left=True))
                self.cache.etcd.revoke(self.lease)

    def peers(self) -> list[Peer]:
        cache, peers = self.cache, []
        for name in cache.under("nodes/"):
            if (member := cache.read(name, Member)) and member.id != self.node.id:
                is_live = cache.entry(f"alive/{member.id}")
                peers.append(Peer(member, LIVE if is_live else LEFT if member.left else LOST))
        return peers

    def departed(self) -> list[Member]:
        now, gone = self.clock(), [peer for peer in self.peers() if peer.state != LIVE]
        since = self._gone_since = {
            p.member.id: self._gone_since.get(p.member.id, now) for p in gone
        }
        return [p.member for p in gone if now - since[p.member.id] >= _FORGET_AFTER_S[p.state]]

    def forget(self, member: Member) -> None:
        with contextlib.suppress(EtcdError):
            self.cache.delete(f"nodes/{member.id}")

    def _renew(self) -> None:
        now, etcd = self.clock(), self.cache.etcd
        if self.problem or now - self._renewed >= self.lease_s / 4:
            if not (self.lease and etcd.renew(self.lease)):
                self.lease = etcd.grant(self.lease_s)
            self._renewed = now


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
