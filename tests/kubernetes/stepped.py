"""Real stores under the agents of tests/unit/agent/fleet.py, which have no threads of their own.

Every call is a real one. Only time is not: a watch ends once it has caught up, and a link that is
cut loses its lease at once.
"""

from unittest import mock

from kvwatch.agent.config.sections import FleetConfig
from kvwatch.agent.fleet import etcd_fleet
from kvwatch.agent.fleet.etcd_client import Etcd
from kvwatch.agent.fleet.kubernetes import fleet as kubernetes_fleet
from kvwatch.agent.fleet.kubernetes.api import Api
from kvwatch.agent.fleet.kubernetes.store import KubernetesStore
from kvwatch.agent.fleet.store import StoreError

ROOT = "/kvwatch/default/"
_PATIENCE_S = 30


def client_of(server, root=ROOT, timeout_s=_PATIENCE_S, **settings):
    config = FleetConfig(**server.settings(timeout_s=timeout_s, **settings))
    if config.kubernetes:
        return KubernetesStore(Api(config.kubernetes, timeout_s), root, "tests", timeout_s)
    return Etcd(config)


class SteppedStore:
    def __init__(self, server, stack):
        server.empty()
        self.settings, self.has_changed = server.settings, True
        self._server, self._stack, self._marked = server, stack, 0
        self._own = self.client()

    def client(self):
        client = client_of(self._server)
        self._stack.callback(client.close)
        return client

    def link(self):
        return Link(self)

    def reached_by(self, link):
        is_etcd = "endpoints" in self.settings()
        where = (etcd_fleet, "Etcd") if is_etcd else (kubernetes_fleet, "KubernetesStore")
        return mock.patch.object(*where, lambda *_: link)

    def mark(self):
        """The revision of a write that follows all others."""
        if self.has_changed:
            self.has_changed, value = False, str(self._marked).encode()
            is_written, now = self._own.swap(f"{ROOT}shared/mark", self._marked, value)
            assert is_written
            self._marked = now.revision
        return self._marked


class Link:
    def __init__(self, store):
        self.is_cut, self._lease = False, None
        self._store, self._client = store, store.client()

    def __getattr__(self, name):
        def call(*arguments):
            try:
                return getattr(self._reach(), name)(*arguments)
            finally:
                self._store.has_changed |= name not in ("read", "renew")

        return call

    def grant(self, seconds):
        self._lease = self._reach().grant(seconds)
        return self._lease

    def watch(self, prefix, after):
        client, end = self._reach(), self._store.mark()
        yield []
        while after < end:
            for entries in client.watch(prefix, after):
                yield entries
                if (after := entries[-1].revision if entries else after) >= end:
                    return

    def close(self):
        lease, self._lease = self._lease, None
        if lease:
            self._client.revoke(lease)
            self._store.has_changed = True

    def _reach(self):
        if self.is_cut:
            raise StoreError("the link is cut")
        return self._client
