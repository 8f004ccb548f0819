import pytest

from kvwatch.core.modes import Mode
from kvwatch.engine_hooks.reporter import Reporter
from tests.unit.samples import facts


@pytest.fixture
def reporter(folder, clock):
    reporter = Reporter(folder, Mode.ENFORCE, clock)
    reporter.facts = facts()
    return reporter
