import pytest

from tests.kubernetes.server import ApiServer
from tests.services.conftest import pagerduty, scale, stack  # noqa: F401


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running
