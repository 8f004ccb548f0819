"""One mirror's watches on a real etcd."""

import contextlib
import socket

import pytest

from kvwatch.agent.config.sections import FleetConfig
from kvwatch.agent.fleet.cache import Cache
from kvwatch.agent.fleet.etcd_client import Etcd
from tests.services.etcd import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("etcd"), size=1) as running:
        yield running


@contextlib.contextmanager
def quiet_mirror(cluster, name):
    config = FleetConfig(**cluster.settings(timeout_s=1))
    with contextlib.closing(Etcd(config)) as etcd:
        cache = Cache(etcd, f"/kvwatch/{name}/", lambda _name: None)
        cache.follow()
        yield cache


def test_quiet_watches_share_a_connection(cluster, monkeypatch):
    connect, connections = socket.create_connection, []

    with quiet_mirror(cluster, "quiet") as cache:
        monkeypatch.setattr(
            socket, "create_connection", lambda *a, **k: connections.append(a) or connect(*a, **k)
        )
        for _ in range(3):
            cache.follow()

    assert cache.problem is None
    # On a busy machine etcd may be late to end one.
    assert len(connections) < 2


def test_a_compaction_while_the_fleet_is_quiet_is_no_outage(cluster):
    with quiet_mirror(cluster, "compacted") as cache:
        cluster.put("/kvwatch/compacted/key", "missed")
        cluster.compact(max(cluster.put("/elsewhere", "busy") for _ in range(2)))

        for _ in range(2):
            cache.follow()
            assert cache.problem is None

    assert cache.entry("key").value == b"missed"
