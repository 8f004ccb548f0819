"""The mode that is shown is the one by which a finding is judged."""

import pytest

from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import plugin
from tests.unit.agent.node import disk_error, latched, rank, spool, stored, tick
from tests.unit.samples import MODEL, facts, finding


@pytest.mark.parametrize("other", list(Mode))
def test_a_leak_from_an_enforcing_engine_is_judged_by_the_mode_that_is_shown(agent, folder, other):
    rank(folder, Mode.ENFORCE)
    rank(folder, other, engine="node-1:2")
    agent.monitor.step()

    agent.intake.report(finding(mode=Mode.ENFORCE, blocked=True))

    assert agent.reader.inventory.mode_of(MODEL) is agent.reader.inventory.mode_of() is other
    assert stored(agent)[0]["mode"] == other.value
    assert agent.switch.is_disabled(MODEL) is (other is Mode.ENFORCE)


def test_an_observing_agent_disables_nothing_for_an_engine_that_is_gone(start, folder, monkeypatch):
    monkeypatch.setenv("KVWATCH_MODE", "observe")
    spool(folder, finding(mode=Mode.ENFORCE))
    agent = start()

    tick(agent)

    assert (agent.reader.inventory.mode_of(), latched(folder), len(stored(agent))) == (
        Mode.OBSERVE,
        set(),
        1,
    )


@pytest.fixture(params=["obsreve", "false", "0", "disabled", ""])
def mistyped(request, folder, monkeypatch):
    with monkeypatch.context() as engine:
        engine.setenv("KVWATCH_MODE", request.param)
        settings = Settings.from_environment()
    hooks = Reporter(folder, settings.mode)
    plugin.build(settings, hooks)
    hooks.facts = facts()
    hooks.blind(*settings.problems)
    hooks.flush()
    return hooks


def test_a_mistyped_mode_blocks_and_pages_and_disables_nothing(agent, folder, pages, mistyped):
    mistyped.report(Kind.UNWRITTEN_PAGES, "a test", blocked=True)
    mistyped.report(Kind.LATE_WRITE, "one that could not be blocked")
    mistyped.flush()

    tick(agent)
    agent.intake.report(finding(Kind.CANARY_LEAK))

    assert mistyped.mode.blocks
    assert (latched(folder), pages.classes()) == (set(), ["blind", "leak"])


def test_a_mistyped_mode_weakens_neither_other_engines_nor_a_mode_that_is_set(
    agent, folder, mistyped
):
    rank(folder, Mode.ENFORCE, engine="node-1:2")
    agent.monitor.step()
    assert agent.reader.inventory.mode_of(MODEL) is Mode.ENFORCE

    agent.settings.set_mode(Mode.ENFORCE, "me")
    agent.intake.report(finding(mode=mistyped.mode, blocked=True))
    assert latched(folder) == {MODEL}


def test_a_stricter_mode_that_only_the_control_file_took_survives_a_restart(start):
    agent = start()
    agent.settings.set_mode(Mode.OBSERVE, "me")
    agent.db.save_state = disk_error

    agent.settings.set_mode(Mode.ENFORCE, "me")

    assert agent.reader.inventory.mode_of() is Mode.ENFORCE
    assert "No space left" in agent.switch.unstored()[0]
    assert start().reader.inventory.mode_of() is Mode.ENFORCE
