"""A frozen agent, a failing folder and a clock that is set, each beside its healthy case."""

import contextlib
import tempfile

import pytest

from kvwatch.agent.alerting.pagerduty import DeliveryError
from kvwatch.agent.checks.self_check import CLOCK_JUMPED, FOLDER_FAILS, FROZEN, MOST_REPORTS
from kvwatch.agent.intake.intake import QUIET_S
from kvwatch.agent.storage.database import EVIDENCE_FINDINGS
from kvwatch.core.findings import Kind
from tests.unit.agent.node import disk_error, force, latched, rank, stored, tick
from tests.unit.agent.test_paging import silence
from tests.unit.agent.test_watching import series
from tests.unit.agent.test_webhooks import alert, moment
from tests.unit.samples import MODEL, finding

HOUR_S, YEAR_S = 3600, 365 * 86_400


def live(agent, seconds, *reporters):
    """Time passes in steps too short to be a freeze."""
    for _ in range(max(1, seconds // 4)):
        agent.clocks.wall.now += min(seconds, 4)
        agent.monitor.beat()
        for reporter in reporters:
            reporter.flush()
        agent.reader.inventory.ranks.refresh()
    tick(agent)


def details(agent):
    return [found["detail"] for found in agent.lists.own_findings(100)[::-1]]


@pytest.mark.parametrize(("gap_s", "found"), [(19, []), (20, [FROZEN]), (HOUR_S, [FROZEN])])
def test_a_freeze_is_reported_once_and_is_no_engines_silence(agent, folder, pages, gap_s, found):
    rank(folder)
    live(agent, 12)

    # The engine was frozen too, and the agent looks at it before its own clock.
    tick(agent, gap_s)
    live(agent, 0)
    live(agent, 4)

    assert details(agent) == found
    assert pages.classes() == ["blind"] * len(found)
    live(agent, 32)
    assert details(agent) == [*found, "the engine went silent without shutting down"]


@pytest.mark.parametrize(
    ("jump_s", "counts"),
    [(29, []), (-29, []), (HOUR_S, [{"forward_s": HOUR_S}]), (-YEAR_S, [{"back_s": YEAR_S}])],
)
def test_a_jump_is_reported_once_and_its_page_ends_on_time(agent, pages, jump_s, counts):
    agent.clocks.wall.lead_s += jump_s
    live(agent, 0)
    live(agent, int(QUIET_S) - 8)
    assert [(f["detail"], f["counts"]) for f in stored(agent)] == [
        (CLOCK_JUMPED, c) for c in counts
    ]
    assert pages.classes() == ["blind"] * len(counts)

    live(agent, 12)
    assert pages.classes() == []


def test_a_slewing_clock_is_no_jump_and_a_flapping_one_no_storm(agent, pages):
    for _ in range(100):
        agent.clocks.wall.lead_s += 1
        agent.monitor.beat()
    tick(agent)
    assert details(agent) == []

    for lead_s in (HOUR_S, 0) * 50:
        agent.clocks.wall.lead_s = lead_s
        agent.monitor.beat()
    tick(agent)
    assert (len(details(agent)), len(pages.events)) == (MOST_REPORTS, 1)


@pytest.mark.parametrize("jump_s", [YEAR_S, -YEAR_S])
def test_a_jump_moves_no_silence_and_no_retry(agent, api, bearer, pages, jump_s):
    pages.error = DeliveryError("no", 429, 100)
    agent.intake.report(finding())
    short, long = (silence(api, bearer, seconds=s).json()["id"] for s in (100, 1000))
    tick(agent)
    pages.error = None

    agent.clocks.wall.lead_s += jump_s
    tick(agent, 99)
    assert (set(agent.reader.alerts.silences()), pages.events) == ({short, long}, [])
    assert series(agent, "outbox_oldest_age_seconds") == {(): 99}

    api.post(f"/v1/silences/{long}/end", json={}, headers=bearer()).raise_for_status()
    tick(agent, 2)
    assert (agent.reader.alerts.silences(), pages.classes()) == ({}, ["leak"])


def test_a_restart_on_a_clock_that_was_set_back_stretches_nothing(start, connect, bearer, pages):
    agent = start()
    agent.intake.report(finding(Kind.DOUBLE_FREE))
    silence(connect(agent), bearer)
    agent.clocks.wall.lead_s -= YEAR_S

    agent = start()
    tick(agent, 1)
    assert (agent.reader.alerts.silences(), pages.classes()) == ({}, ["double_free"])
    tick(agent, HOUR_S)
    assert pages.classes() == []


def test_no_clock_but_the_agents_running_time_ages_a_finding(start):
    agent = start(retention={"days": 1})
    for _ in range(EVIDENCE_FINDINGS + 1):
        agent.intake.report(finding(Kind.UNSAFE_RELEASE, time=agent.clocks.wall() - YEAR_S))

    for hours, left in ((0, 1), (13, 1), (10, 1), (1, 0)):
        agent.clocks.wall.lead_s += YEAR_S
        agent = start(retention={"days": 1})
        agent.clocks.wall.now += hours * HOUR_S
        agent.prune()
        assert len(stored(agent)) == EVIDENCE_FINDINGS + left


@pytest.mark.parametrize("is_set_right", [False, True])
def test_an_enable_on_a_clock_that_is_ahead_shuts_out_no_alert(
    agent, api, bearer, folder, is_set_right
):
    agent.clocks.wall.lead_s = YEAR_S
    agent.intake.report(finding())
    force(agent)
    agent.clocks.wall.lead_s = 0 if is_set_right else YEAR_S

    alert(api, bearer(), at=moment(agent.clocks.wall.now + 1))

    assert latched(folder) == {MODEL}


def test_a_disable_that_only_the_database_took_is_not_called_done(
    agent, api, bearer, folder, monkeypatch
):
    with monkeypatch.context() as broken:
        broken.setattr(agent.switch.file, "write", disk_error)
        for answer in (alert(api, bearer()).json() for _ in range(2)):
            assert (answer["disabled"], answer["outcomes"][0]["result"]) == ([], "not_stored")
        agent.evaluator.step()
        agent.evaluator.step()
        assert "No space" in agent.reader.storage.problem

    agent.evaluator.step()

    assert latched(folder) == {MODEL}


def test_a_failing_folder_is_one_finding_that_shows_before_it_is_stored(
    agent, folder, pages, monkeypatch
):
    def run(seconds, *reporters):
        for _ in range(3):
            agent.monitor.tend_disk()
            with contextlib.suppress(OSError):
                live(agent, seconds // 3, *reporters)
            agent.evaluator.step()
            agent.sender.step(leaks=False)

    reporter = rank(folder)
    run(12, reporter)
    assert (details(agent), pages.events) == ([], [])

    with monkeypatch.context() as broken:
        broken.setattr(tempfile, "TemporaryFile", disk_error)
        for name in ("add", "save_record"):
            broken.setattr(agent.db, name, disk_error)
        run(60)
        assert (details(agent), stored(agent)) == ([FOLDER_FAILS], [])
        assert series(agent, "findings_total", "kind")["blind",] == 1
        assert (pages.classes(), len(pages.events)) == (["blind", "storage"], 2)
    run(0)
    run(72, reporter)

    assert [found["detail"] for found in stored(agent)] == details(agent) == [FOLDER_FAILS]
    assert series(agent, "findings_total", "kind")["blind",] == 1
    assert (pages.classes(), latched(folder)) == ([], set())
