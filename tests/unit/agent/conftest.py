import os
import time

import httpx
import pytest
from fastapi.testclient import TestClient

from kvwatch.agent.actions.router.action import Router
from kvwatch.agent.config import credentials
from kvwatch.agent.config.schema import Config
from kvwatch.agent.model.clocks import Clocks
from tests.unit.agent.built import Agent
from tests.unit.agent.node import PAGERDUTY_SECRET, ROUTING_KEY, WallClock
from tests.unit.agent.site import Pages, Site
from tests.unit.servers import Deployment

PAGERDUTY = {
    "url": "https://127.0.0.1:9",
    "routing_key": {"env": "ROUTING_KEY"},
    "webhook_secret": {"env": "SIGNING_SECRET"},
}


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def pages():
    return Pages()


@pytest.fixture
def site():
    return Site()


@pytest.fixture
def wall_clock():
    return WallClock(time.time())


@pytest.fixture
def start(folder, pages, wall_clock, monkeypatch):
    """Starts an agent on the folder, in place of the last one. It has no threads of its own."""
    running, clock = [], wall_clock
    monkeypatch.setenv("ROUTING_KEY", ROUTING_KEY)
    monkeypatch.setenv("SIGNING_SECRET", PAGERDUTY_SECRET)
    monkeypatch.setattr(Router, "sleep", lambda *_: None)

    def start(deployment=None, /, **settings):
        if running:
            running.pop().close()
        deployment = deployment or Deployment()
        agent = Agent(
            Config(**{"pagerduty": PAGERDUTY} | settings),
            folder,
            deployment.client(),
            transport=httpx.MockTransport(deployment.handle),
            clocks=Clocks(clock, lambda: clock.now),
            enqueue=pages,
        )
        agent.db._db.execute("PRAGMA synchronous = OFF")
        running.append(agent)
        return agent

    yield start
    for agent in running:
        agent.close()


@pytest.fixture
def agent(start):
    return start()


@pytest.fixture
def connect():
    return lambda agent: TestClient(agent.api(), base_url="http://127.0.0.1:19710")


@pytest.fixture
def api(agent, connect):
    return connect(agent)


@pytest.fixture
def bearer(folder):
    def bearer(name=credentials.ADMIN):
        token = credentials.token_path(folder, name).read_text().strip()
        return {"Authorization": f"Bearer {token}"}

    return bearer
