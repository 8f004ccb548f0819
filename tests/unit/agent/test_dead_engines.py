"""The reports that crashed engines leave behind."""

import os
import time

import pytest

from kvwatch.agent.checks import preflight
from kvwatch.agent.inventory import ranks as tracking
from kvwatch.agent.inventory.ranks import SILENT_AFTER_S, TOO_MANY_DEAD, Ranks
from kvwatch.engine_hooks.runtime import shutdown
from kvwatch.engines import hook_files
from tests.unit.agent.node import rank
from tests.unit.agent.test_vetting import UNUSED, publish
from tests.unit.samples import MODEL

LIMIT = 4


@pytest.fixture
def ranks(folder, clock, monkeypatch):
    monkeypatch.setattr(tracking, "MAX_DEAD_RANKS", LIMIT)
    return Ranks(folder, clock)


def crashed(folder, engine, ago_s, **facts):
    reporter = rank(folder, engine=engine, **facts)
    os.utime(folder.report(engine, 0), (time.time() - ago_s,) * 2)
    return reporter


def states(ranks):
    return {status.report.facts.engine: status.state for status in ranks.all()}


@pytest.mark.parametrize("ago_s", [60, -3600], ids=["a minute ago", "on a clock since set back"])
def test_a_report_that_was_old_at_the_start_is_not_live(folder, ranks, ago_s):
    crashed(folder, "dead:1", ago_s)
    rank(folder, engine="alive:1")

    ranks.refresh()

    assert states(ranks) == {"alive:1": "live", "dead:1": "silent"}


def test_a_wrong_date_on_a_live_ranks_file_raises_no_alarm(folder, ranks, clock):
    reporter = crashed(folder, "alive:1", 3600)
    assert ranks.refresh() == []

    clock.now += 1
    reporter.flush()

    assert (ranks.refresh(), states(ranks)) == ([], {"alive:1": "live"})


def test_a_held_engine_that_died_does_not_fail_readyz_after_a_restart(start, connect, folder):
    agent = start()
    publish(agent, pool=9000, counters=UNUSED)
    assert connect(agent).get(f"/readyz/{MODEL}").json()["state"] == "held"
    os.utime(folder.report("prefill:1", 0), (time.time() - 60,) * 2)

    agent = start()
    agent.monitor.step()

    assert connect(agent).get(f"/readyz/{MODEL}").status_code == 200


@pytest.mark.parametrize("ago_s", [1, 600])
def test_only_the_newest_of_the_dead_are_read_and_kept(folder, ranks, clock, monkeypatch, ago_s):
    for pod in range(20):
        crashed(folder, f"pod-{pod}:1", ago_s + pod / 10)
    read, reads = hook_files.read, []
    monkeypatch.setattr(
        hook_files, "read", lambda path, kind: reads.append(path) or read(path, kind)
    )

    ranks.refresh()
    ranks.refresh()
    clock.now += SILENT_AFTER_S
    details = [finding.detail for finding in ranks.refresh()]

    assert states(ranks) == {f"pod-{pod}:1": "silent" for pod in range(LIMIT)}
    assert len(reads) == len(list(folder.engines.iterdir())) == LIMIT
    assert details == ["the engine went silent without shutting down"] * LIMIT + [TOO_MANY_DEAD]


def test_ranks_that_live_have_no_limit_and_raise_nothing(folder, ranks, clock):
    reporters = [rank(folder, rank=number) for number in range(3 * LIMIT)]
    for _ in range(3):
        assert ranks.refresh() == []
        clock.now += SILENT_AFTER_S
        for reporter in reporters:
            reporter.flush()

    assert len(ranks.live()) == 3 * LIMIT


def test_one_models_crashes_do_not_hide_anothers(folder, ranks, clock):
    crashed(folder, "quiet:1", 10, model="another")
    for pod in range(3 * LIMIT):
        ranks.refresh()
        clock.now += SILENT_AFTER_S
        rank(folder, engine=f"pod-{pod}:1")

    assert "another" in {finding.model for finding in ranks.refresh()}
    assert list(states(ranks).values()).count("silent") == LIMIT


def test_clean_shutdowns_hide_no_earlier_crash_from_an_agent_that_starts(folder, ranks, clock):
    crashed(folder, "crashed:1", 600)
    for pod in range(3 * LIMIT):
        crashed(folder, f"pod-{pod}:1", 60)
        shutdown.announce(folder, f"pod-{pod}:1")

    ranks.refresh()
    clock.now += SILENT_AFTER_S

    assert [finding.engine for finding in ranks.refresh()] == ["crashed:1"]


def test_many_clean_shutdowns_raise_nothing_and_leave_nothing(folder, ranks, clock):
    for pod in range(3 * LIMIT):
        rank(folder, engine=f"pod-{pod}:1")
        shutdown.announce(folder, f"pod-{pod}:1")

    for _ in range(4):
        assert ranks.refresh() == []
        clock.now += SILENT_AFTER_S

    assert list(folder.engines.iterdir()) == []


def test_the_engines_that_came_and_went_are_remembered_up_to_a_limit(agent, folder, monkeypatch):
    monkeypatch.setattr(preflight, "MAX_ABSENT", LIMIT)
    for pod in range(3 * LIMIT):
        agent.clocks.wall.now += SILENT_AFTER_S
        rank(folder, engine=f"pod-{pod}:1")
        agent.monitor.step()

    assert list(agent.db.engine_holds()) == [f"pod-{n}:1" for n in range(2 * LIMIT - 1, 3 * LIMIT)]
