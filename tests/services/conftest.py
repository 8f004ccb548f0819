import contextlib

import pytest

from tests.services.pagerduty import PagerDuty
from tests.unit.conftest import kvwatch  # noqa: F401


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def pagerduty(tmp_path):
    with PagerDuty(tmp_path / "pagerduty") as stand_in:
        yield stand_in
    assert stand_in.violations == []


@pytest.fixture
def scale(request):
    """Chooses between CI's count and the full one."""
    return lambda few, many: many if request.config.getoption("--full") else few
