"""A spool and a rank's own queue that are both full."""

import pytest

from kvwatch.core.findings import Kind
from kvwatch.core.reports import Total
from kvwatch.engine_hooks.runtime import reporter as reporting
from kvwatch.engine_hooks.runtime.finding_queue import ASSURED
from tests.unit.hooks.handoffs import spooled

SPOOL, QUEUE = 5, 30


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(reporting, "MAX_SPOOLED_FINDINGS", SPOOL)
    monkeypatch.setattr(reporting, "MAX_WAITING_FINDINGS", QUEUE)


def flood(reporter, kind=Kind.UNSAFE_RELEASE, **fields):
    for _ in range(3):
        for _ in range(QUEUE):
            reporter.report(kind, "flood", **fields)
        reporter.flush()


def details(reporter, folder):
    return [finding["detail"] for finding in spooled(reporter, folder)]


@pytest.mark.parametrize(
    ("kind", "blocked"),
    [(Kind.UNSAFE_RELEASE, False), (Kind.FOREIGN_PAGE, False), (Kind.UNWRITTEN_PAGES, True)],
)
def test_a_leak_that_got_out_reaches_the_disk_behind_any_flood(reporter, folder, kind, blocked):
    flood(reporter, kind, blocked=blocked)

    reporter.report(Kind.UNWRITTEN_PAGES, "the leak", blocked=False)

    assert "the leak" in details(reporter, folder)


def test_both_stay_bounded_and_each_loss_is_counted(reporter, folder):
    flood(reporter)
    flood(reporter, Kind.UNWRITTEN_PAGES)

    written = len(details(reporter, folder))
    assert written == SPOOL + 2 * ASSURED
    assert written + len(reporter._waiting) + reporter.counters().totals[
        Total.LOST_EVENTS.value
    ] == (6 * QUEUE)
    assert len(reporter._waiting) <= QUEUE


def test_leaks_take_the_places_of_lesser_findings(reporter, folder, monkeypatch):
    flood(reporter)
    for _ in range(QUEUE - ASSURED):
        reporter.report(Kind.UNWRITTEN_PAGES, "leak")

    monkeypatch.setattr(reporting, "MAX_SPOOLED_FINDINGS", 1000)

    assert details(reporter, folder).count("leak") == QUEUE - ASSURED


def test_a_leak_after_an_enable_passes_a_spool_that_is_still_full_of_the_last(reporter, folder):
    reporter.disabled = True
    flood(reporter, Kind.UNWRITTEN_PAGES)
    reporter.disabled = False
    reporter.flush()

    reporter.report(Kind.UNWRITTEN_PAGES, "again")

    assert "again" in details(reporter, folder)
