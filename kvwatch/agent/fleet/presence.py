"""This agent's lease in etcd, and what hangs on it: its place in the roster and its canaries."""

import contextlib
import threading
import time
from collections.abc import Callable
from urllib.parse import quote

from kvwatch.agent.fleet.etcd import EtcdError
from kvwatch.agent.fleet.members import LEFT, LIVE, LOST, Member, Peer
from kvwatch.agent.fleet.mirror import Mirror
from kvwatch.agent.identity import Node
from kvwatch.agent.wire import Record, changed

# Long enough for a restart, and for someone to notice a node that vanished.
FORGET_AFTER_S = {LEFT: 300.0, LOST: 3600.0}


class _Holder(Record):
    node: str


class Presence:
    def __init__(
        self, mirror: Mirror, node: Node, lease_s: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.lease: str | None = None
        # Why etcd takes no writes from this agent.
        self.problem: str | None = None
        self._mirror = mirror
        self._etcd = mirror.etcd
        self._node = node
        self._holder = _Holder(node=node.name).encode()
        self._lease_s = lease_s
        self._clock = clock
        self._renewed = float("-inf")
        self._claimed: set[str] = set()
        self._gone_since: dict[str, float] = {}
        self._lock = threading.Lock()
        self._member: Member | None = None

    def announce(self, member: Member) -> None:
        mirror, name = self._mirror, f"alive/{self._node.id}"
        with self._lock:
            if self._member and self._member.left:
                return
            self._member = member
            try:
                self._renew()
                if not self._holds(name):
                    self._etcd.put(mirror.prefix + name, self._holder, self.lease)
                if mirror.read(f"nodes/{member.id}", Member) != member:
                    self._etcd.put(f"{mirror.prefix}nodes/{member.id}", member.encode())
                self.problem = None
            except EtcdError as error:
                self.problem = str(error)

    def leave(self, member: Member) -> None:
        with self._lock, contextlib.suppress(EtcdError):
            self._member = changed(member, left=True)
            if self.lease:
                self._etcd.put(f"{self._mirror.prefix}nodes/{member.id}", self._member.encode())
                self._etcd.revoke(self.lease)

    def peers(self) -> list[Peer]:
        mirror, peers = self._mirror, []
        for name in mirror.under("nodes/"):
            if (member := mirror.read(name, Member)) and member.id != self._node.id:
                is_live = mirror.entry(f"alive/{member.id}")
                peers.append(Peer(member, LIVE if is_live else LEFT if member.left else LOST))
        return peers

    def departed(self) -> list[Member]:
        now, gone = self._clock(), [peer for peer in self.peers() if peer.state != LIVE]
        since = self._gone_since = {
            p.member.id: self._gone_since.get(p.member.id, now) for p in gone
        }
        return [p.member for p in gone if now - since[p.member.id] >= FORGET_AFTER_S[p.state]]

    def forget(self, member: Member) -> None:
        with contextlib.suppress(EtcdError):
            self._etcd.delete(f"{self._mirror.prefix}nodes/{member.id}")

    def claim_canary(self, model: str) -> bool:
        mirror, name = self._mirror, _canary(model)
        self._claimed.add(name)
        # Past this, etcd may have given the claim to another agent without a word.
        if mirror.problem or self._clock() - self._renewed >= self._lease_s:
            return False
        if mirror.entry(name) is None:
            with contextlib.suppress(EtcdError):
                mirror.take(self._etcd.swap(mirror.prefix + name, 0, self._holder, self.lease)[1])
        return self._holds(name)

    def canary_runner(self, model: str) -> str | None:
        holder = self._mirror.read(_canary(model), _Holder)
        return holder.node if holder else None

    def release_idle_canaries(self) -> None:
        claimed, self._claimed = self._claimed, set()
        for name in self._mirror.under("canary/"):
            if name not in claimed and self._holds(name) and not self._mirror.problem:
                with contextlib.suppress(EtcdError):
                    self._etcd.delete(self._mirror.prefix + name)

    def _holds(self, name: str) -> bool:
        entry = self._mirror.entry(name)
        return bool(entry and self.lease and entry.lease == self.lease)

    def _renew(self) -> None:
        now = self._clock()
        if self.problem or now - self._renewed >= self._lease_s / 4:
            if not (self.lease and self._etcd.renew(self.lease)):
                self.lease = self._etcd.grant(self._lease_s)
            self._renewed = now


def _canary(model: str) -> str:
    return f"canary/{quote(model, safe='')}"
