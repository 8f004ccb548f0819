import pytest
from fastapi.testclient import TestClient

from kvwatch.agent import credentials
from kvwatch.agent.api import create_app
from kvwatch.agent.config import Config
from kvwatch.agent.service import Agent
from tests.unit.agent.node import PAGERDUTY_SECRET
from tests.unit.servers import Deployment


@pytest.fixture
def start(folder):
    """Starts an agent on the folder, in place of the last one."""
    running = []

    def start(deployment=None, **settings):
        if running:
            running.pop().close()
        running.append(Agent(Config(**settings), folder, (deployment or Deployment()).client()))
        return running[0]

    yield start
    for agent in running:
        agent.close()


@pytest.fixture
def agent(start):
    return start()


@pytest.fixture
def api(agent):
    return TestClient(create_app(agent, PAGERDUTY_SECRET))


@pytest.fixture
def bearer(agent, folder):
    def bearer(name=credentials.ADMIN):
        token = credentials.token_path(folder, name).read_text().strip()
        return {"Authorization": f"Bearer {token}"}

    return bearer
