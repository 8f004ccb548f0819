import pytest

from kvwatch.agent.inventory.ranks import SILENT_AFTER_S, Ranks
from kvwatch.engine_hooks.runtime import shutdown
from tests.unit.agent.node import rank


@pytest.fixture
def ranks(folder, clock):
    return Ranks(folder, clock)


def after_a_while(ranks, clock):
    ranks.refresh()
    clock.now += SILENT_AFTER_S
    return ranks.refresh()


def test_a_rank_that_keeps_reporting_is_live(folder, ranks, clock):
    reporter = rank(folder)
    for _ in range(3):
        assert ranks.refresh() == []
        clock.now += SILENT_AFTER_S
        reporter.flush()

    assert [status.state for status in ranks.all()] == ["live"]


def test_silence_is_one_blind_finding(folder, ranks, clock):
    rank(folder)

    (first,), (again,) = after_a_while(ranks, clock), ranks.refresh()

    assert (first.kind, first.engine, first.id) == ("blind", "node-1:30001", again.id)


def test_deleting_a_report_does_not_hide_the_silence(folder, ranks, clock):
    rank(folder)
    ranks.refresh()
    folder.report("node-1:30001", 0).unlink()

    assert len(after_a_while(ranks, clock)) == 1


def test_a_clean_shutdown_raises_nothing_and_is_forgotten(folder, ranks, clock):
    rank(folder)
    shutdown.announce(folder, "node-1:30001")

    assert after_a_while(ranks, clock) == []
    clock.now += 60
    assert (ranks.refresh(), ranks.all(), list(folder.engines.iterdir())) == ([], [], [])


def test_an_earlier_shutdown_does_not_excuse_the_next_engines_silence(folder, ranks, clock):
    shutdown.announce(folder, "node-1:30001")
    rank(folder)

    assert len(after_a_while(ranks, clock)) == 1


def test_nor_does_it_when_the_next_engine_starts_on_a_clock_that_was_set_back(folder, ranks, clock):
    reporter = rank(folder)
    shutdown.announce(folder, "node-1:30001")
    ranks.refresh()
    reporter._started -= 3600
    reporter.flush()

    assert len(after_a_while(ranks, clock)) == 1


def test_an_unreadable_report_is_blindness(folder, ranks):
    (folder.engines / "x.0.json").write_text('{"format": 2}')

    assert "cannot read x.0.json: it has format 2" in ranks.refresh()[0].detail
