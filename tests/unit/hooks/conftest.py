from types import SimpleNamespace

import pytest

from kvwatch.core.control import Mode
from kvwatch.engine_hooks.runtime.hooks import Dispatcher, HookTimer
from kvwatch.engine_hooks.runtime.reporter import Reporter
from tests.unit.samples import facts


@pytest.fixture
def guard():
    """Wraps one hook with these handlers."""

    def guard(on_error, before, after, timer=None):
        dispatcher = Dispatcher(timer or HookTimer(), lambda _hook, error: on_error(error))
        dispatcher.add(SimpleNamespace(before_step=before, after_step=after))
        return dispatcher.wrapper("step")

    return guard


@pytest.fixture
def reporter(folder, clock):
    reporter = Reporter(folder, Mode.ENFORCE, clock)
    reporter.facts = facts()
    return reporter
