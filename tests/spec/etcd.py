"""An etcd in memory, whose watches deliver only when a trace says so."""

import itertools

from kvwatch.agent.fleet.etcd_client import Entry
from kvwatch.agent.fleet.store import StoreError


class Server:
    def __init__(self):
        # Every write, in order. An entry's revision is its place here, from 1.
        self.log = []
        self.leases = itertools.count(1)

    def entries(self):
        return {entry.key: entry for entry in self.log}


class Link:
    """One agent's client."""

    def __init__(self, server):
        self.is_up = False
        self._server = server

    def read(self, prefix):
        entries = self._reach().entries().values()
        return [entry for entry in entries if entry.key.startswith(prefix)], len(self._server.log)

    def put(self, key, value, lease=None):
        log = self._reach().log
        log.append(Entry(key, value, len(log) + 1, lease))

    def swap(self, key, revision, value, lease=None):
        absent = Entry(key, None, len(self._reach().log))
        now = self._server.entries().get(key)
        if revision != (now.revision if now else 0):
            return False, now or absent
        self.put(key, value, lease)
        return True, self._server.log[-1]

    def watch(self, prefix, after):
        yield [entry for entry in self._reach().log[after:] if entry.key.startswith(prefix)]

    def grant(self, _seconds):
        return str(next(self._reach().leases))

    def renew(self, _lease):
        return bool(self._reach())

    def close(self):
        self.is_up = False

    def _reach(self):
        if not self.is_up:
            raise StoreError("the link is cut")
        return self._server
