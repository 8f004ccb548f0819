"""A real etcd that another program fills."""

import contextlib

import httpx
import pytest

from kvwatch.agent.config.schema import Config
from kvwatch.agent.model.clocks import Clocks
from kvwatch.core.folder import Folder
from kvwatch.engines.http import Client
from tests.services.etcd import Cluster
from tests.services.nodes import Node, eventually
from tests.unit.agent.built import Agent

QUOTA_BYTES = 4 << 20


@pytest.fixture
def etcd(tmp_path):
    with Cluster(tmp_path / "etcd", size=1, quota_bytes=QUOTA_BYTES) as cluster:
        yield cluster


def fill(etcd, until):
    for _ in range(1000):
        etcd.put("/another", "x" * (QUOTA_BYTES // 100))
        if until():
            return
    pytest.fail("etcd never filled")


def test_the_agent_is_blind_before_etcd_is_full_and_until_it_has_room(etcd, tmp_path):
    config = Config(fleet=etcd.settings(timeout_s=1))
    agent = Agent(config, Folder(tmp_path / "node"), Client(None), clocks=Clocks())
    with contextlib.closing(agent):

        def lack():
            agent.fleet.check_room()
            return agent.fleet.warning

        agent.follow_fleet()
        revision = etcd.put("/another", "")
        assert lack() is None
        assert etcd.put("/another", "") == revision + 1, "the check must add nothing to etcd"

        fill(etcd, lack)
        assert "of its quota" in lack()
        agent.switch.disable("in time", "me", "a test")
        agent.fleet.publish()
        assert agent.fleet.has_published("in time")

        with pytest.raises(httpx.HTTPStatusError):
            fill(etcd, lambda: False)
        assert "etcd is full" in lack()

        etcd.make_room()
        eventually(lambda: lack() is None, "etcd to have room")


def test_a_running_agent_pages_for_a_full_etcd(etcd, tmp_path, pagerduty):
    with pytest.raises(httpx.HTTPStatusError):
        fill(etcd, lambda: False)

    with Node(tmp_path, "node", fleet=etcd.settings(), pagerduty=pagerduty.settings()) as node:
        eventually(
            lambda: any("etcd is full" in found["detail"] for found in node.findings()), "blindness"
        )
        eventually(lambda: pagerduty.about("unknown"), "the page")
