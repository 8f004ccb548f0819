"""Three agents' seeded histories, and their unit tests, on a real API server and a real etcd.

`FLEET_HISTORIES=500` runs more.
"""

import pytest

from tests.kubernetes.stepped import SteppedStore
from tests.services.etcd import Cluster
from tests.spec.test_fleet_histories import (  # noqa: F401
    _quiet,
    test_three_agents_keep_their_promises_whatever_fails,
)
from tests.unit.agent.fleet import Fleet
from tests.unit.agent.test_fleet import *  # noqa: F403


@pytest.fixture(scope="module", params=["kubernetes", "etcd"])
def _server(request, tmp_path_factory):
    if request.param == "kubernetes":
        yield request.getfixturevalue("server")
    else:
        with Cluster(tmp_path_factory.mktemp("etcd"), size=1) as cluster:
            yield cluster


@pytest.fixture(autouse=True)
def _on_a_real_store(_server, stack, monkeypatch):
    monkeypatch.setattr(Fleet, "new_store", lambda _: SteppedStore(_server, stack))
