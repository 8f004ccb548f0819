"""What must not wait for the findings in the spool, and what they must not undo."""

import dataclasses
import errno
import os
import resource
import threading

import pytest

from kvwatch.agent.intake import intake, spool_watch
from kvwatch.agent.intake.spool_watch import SpoolWatch
from kvwatch.agent.loops import TICK_S
from kvwatch.agent.model.state import Enable
from kvwatch.agent.storage import backlog
from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.engines import hook_files
from tests.unit.agent.node import disk_error, latched, rank, spool, stored, tick
from tests.unit.samples import MODEL, finding

MANY = 8 * intake.BATCH


@pytest.fixture(autouse=True)
def stored_in_four_commits(monkeypatch):
    monkeypatch.setattr(intake, "STORED_AT_ONCE", MANY // 4)


def pile(folder, kind=Kind.UNWRITTEN_PAGES, count=MANY, **changes):
    spool(folder, *(finding(kind, time=100 + at, **changes) for at in range(count)))


def watch(agent):
    return SpoolWatch(agent.folder.spool, agent.backlog, agent.intake, agent.clocks.steady)


def calls(monkeypatch, owner, name):
    made, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: made.append(a) or real(*a, **k))
    return made


def enable(agent):
    return agent.reader.enable.enable(MODEL, "me", "mended", forced=True)


@pytest.mark.parametrize("kind", [Kind.UNSAFE_RELEASE, Kind.UNWRITTEN_PAGES])
@pytest.mark.parametrize("at", [0, 100 + MANY / 2, 9000], ids=["first", "amid", "last"])
def test_a_leak_in_a_backlog_latches_before_the_rest_is_read_in_full(
    agent, folder, monkeypatch, kind, at
):
    pile(folder, kind, model="noisy")
    spool(folder, finding(time=at))
    parsed = calls(monkeypatch, hook_files, "parse")

    watch(agent).latch()

    assert MODEL in latched(folder)
    assert (len(parsed) <= 3, stored(agent)) == (True, [])


def test_a_new_leak_is_read_first_whatever_its_name_and_needs_no_listing(
    agent, folder, monkeypatch
):
    watching = watch(agent)
    watching.latch()
    pile(folder, Kind.UNSAFE_RELEASE)
    spool(folder, leak := finding(time=0))
    read, listed = calls(monkeypatch, intake, "_read"), calls(monkeypatch, hook_files, "names_in")

    watching.latch()

    assert (leak.id in read[0][0], listed, latched(folder)) == (True, [], {MODEL})


def test_a_leak_latches_while_the_database_and_the_intake_are_busy(agent, folder):
    spool(folder, finding())
    latching = threading.Thread(target=watch(agent).latch)

    with agent.intake.lock, agent.switch.without_enables(), agent.db.transaction():
        latching.start()
        latching.join(30)
        assert latched(folder) == {MODEL}


def test_a_leak_latches_when_no_descriptor_is_free(agent, folder):
    agent.monitor.tend_disk()
    spool(folder, finding())
    watching, taken = watch(agent), []
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EMFILE)):
            taken.extend(iter(lambda: os.open(os.devnull, os.O_RDONLY), None))
        watching.latch()
        watching.store()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)

    assert (latched(folder), len(stored(agent))) == ({MODEL}, 1)


def test_a_backlog_is_stored_whole_and_in_few_commits(agent, folder):
    pile(folder)
    statements = []
    agent.db._db.set_trace_callback(statements.append)

    agent.take_findings()

    assert len(stored(agent)) == agent.intake.counts["unwritten_pages"] == MANY
    assert statements.count("COMMIT") <= 10
    assert not any(folder.spool.iterdir())


def test_many_leaking_models_share_writes_of_the_control_file(agent, folder, monkeypatch):
    spool(folder, *(finding(model=f"model-{number}") for number in range(MANY)))
    writes = calls(monkeypatch, agent.switch.file, "write")

    agent.take_findings()

    assert (len(latched(folder)), len(writes)) == (MANY, MANY // intake.BATCH)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("old", "new"), [(Mode.OBSERVE, Mode.ENFORCE), (Mode.ENFORCE, Mode.OBSERVE)]
)
def test_a_change_of_mode_reads_no_finding_and_each_keeps_its_mode(
    start, folder, monkeypatch, old, new, restarts
):
    agent = start(mode=old.value)
    pile(folder)
    read = calls(monkeypatch, intake, "_read")

    agent.settings.set_mode(new, "me")
    assert (agent.reader.inventory.mode_of(), read) == (new, [])
    agent = start() if restarts else agent
    spool(folder, finding(model="later", time=0))
    agent.take_findings()

    assert {(f["model"], f["mode"]) for f in stored(agent)} == {(MODEL, old), ("later", new)}
    assert latched(folder) == {MODEL if old is Mode.ENFORCE else "later"}


def test_the_first_choice_of_a_mode_leaves_a_backlog_in_its_engines(agent, folder):
    rank(folder, Mode.OBSERVE)
    agent.monitor.step()
    pile(folder)

    agent.settings.set_mode(Mode.ENFORCE, "me")
    agent.take_findings()

    assert latched(folder) == set()


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("some_are_stored", [False, True])
def test_a_backlog_of_leaks_neither_defeats_nor_undoes_an_enable(
    start, folder, pages, restarts, some_are_stored
):
    agent = start()
    pile(folder)
    watch(agent).latch()
    if some_are_stored:
        agent.intake.store_some()

    assert enable(agent).changed
    assert len(stored(agent)) < MANY
    agent = start() if restarts else agent
    tick(agent)

    assert (latched(folder), pages.classes()) == (set(), [])
    assert [(i["findings"], bool(i["closed"])) for i in agent.db.incidents(9)] == [(MANY, True)]


def test_an_enable_just_before_a_commit_does_not_split_the_incident(agent, folder, monkeypatch):
    pile(folder)
    agent.intake.before_enable()
    agent.intake.store_some()
    seen = agent.switch.state.model(MODEL)
    word = {"node": "n", "by": "me", "reason": "mended", "forced": True}
    cleared = seen.enabled(seen, Enable(serial=1, outage=1, began=9e3, time=9e3, **word))

    def enable_meanwhile():
        with agent.switch.together(saves=False):
            agent.switch.merge(cleared)

    monkeypatch.setattr(agent.sender.outbox, "persist", enable_meanwhile)
    agent.take_findings()

    assert [(i["findings"], bool(i["closed"])) for i in agent.db.incidents(9)] == [(MANY, True)]


def test_a_new_leak_behind_an_enabled_backlog_latches_again(agent, folder, pages):
    pile(folder)
    watch(agent).latch()
    enable(agent)

    spool(folder, finding(time=0))
    tick(agent)

    assert (latched(folder), pages.classes()) == ({MODEL}, ["leak"])
    assert [incident["findings"] for incident in agent.db.open_incidents()] == [1]


@pytest.mark.parametrize(
    ("was_full", "age_s", "jump_s", "latches"),
    [(True, 5, 0, False), (False, 5, 0, True), (True, -1, 0, True), (True, 5, -60, True)],
    ids=["held back by the hooks", "not held back", "found since", "the clock was set back"],
)
def test_a_leak_that_waited_in_the_hooks_for_room_undoes_no_enable(
    agent, folder, monkeypatch, was_full, age_s, jump_s, latches
):
    monkeypatch.setattr(backlog, "FULL", 10)
    pile(folder, count=10 if was_full else 9)
    agent.take_findings()
    enable(agent)

    spool(folder, finding(time=agent.clocks.wall() - age_s))
    agent.clocks.wall.lead_s += jump_s
    agent.take_findings()

    assert bool(latched(folder)) == latches


def test_a_page_that_opens_during_a_review_is_not_ended_by_it(agent, folder, monkeypatch):
    def leak_meanwhile():
        spool(folder, finding(Kind.DOUBLE_FREE))
        watch(agent).latch()
        return set()

    sources = (*agent.evaluator.sources, leak_meanwhile)
    dataclasses.replace(agent.evaluator, sources=sources).step()

    assert [page.is_open for page in agent.sender.outbox.entries()] == [True]


def test_a_leak_whose_trip_a_crash_lost_latches_again(start, folder, monkeypatch):
    agent = start()
    spool(folder, finding())
    monkeypatch.setattr(agent.switch.file, "write", disk_error)
    watch(agent).latch()
    agent.backlog.save()

    start().take_findings()

    assert latched(folder) == {MODEL}


def enable_behind_a_full_spool(agent, monkeypatch):
    monkeypatch.setattr(backlog, "FULL", MANY)
    pile(agent.folder)
    watch(agent).latch()
    enable(agent)


@pytest.mark.parametrize("restarts", [False, True])
def test_leaks_that_waited_in_the_hooks_undo_no_enable_however_late_they_are_read(
    start, folder, monkeypatch, restarts
):
    agent = start()
    enable_behind_a_full_spool(agent, monkeypatch)
    agent.intake.store_some()
    spool(folder, *(finding(time=agent.clocks.wall() - 5 - at) for at in range(5)))
    agent = start() if restarts else agent
    watch(agent).latch()

    agent.clocks.wall.now += 600
    agent.take_findings()

    assert (latched(folder), len(stored(agent))) == (set(), MANY + 5)


def test_a_clock_set_back_between_two_runs_hides_no_new_leak(start, folder, monkeypatch):
    agent = start()
    enable_behind_a_full_spool(agent, monkeypatch)
    agent.clocks.wall.lead_s -= 3600
    agent = start()

    spool(folder, finding(time=agent.clocks.wall()))
    agent.take_findings()

    assert latched(folder) == {MODEL}


def test_storage_is_not_called_failing_once_it_works_again(agent, folder, monkeypatch):
    (folder.spool / "a folder.json").mkdir()
    with monkeypatch.context() as full:
        full.setattr(agent.db, "add", disk_error)
        with pytest.raises(OSError, match="No space"):
            agent.take_findings()

    agent.take_findings()

    assert agent.intake.failure is None


def test_what_a_full_disk_held_up_is_stored_without_pauses(agent, folder, monkeypatch):
    pile(folder)
    with monkeypatch.context() as full:
        full.setattr(agent.db, "add", disk_error)
        with pytest.raises(OSError, match="No space"):
            agent.take_findings()
        assert not agent.intake.store_some()

    assert [agent.intake.store_some() for _ in range(4)] == [True, True, True, False]
    assert len(stored(agent)) == MANY


def test_a_leak_that_the_kernel_does_not_tell_of_waits_for_no_backlog(agent, folder, monkeypatch):
    monkeypatch.setattr(spool_watch, "_LONG_LIST", intake.BATCH)
    pile(folder, Kind.UNSAFE_RELEASE)
    watching = watch(agent)
    watching.latch()
    spool(folder, finding(time=9000))

    agent.clocks.wall.now += TICK_S
    watching.store()

    assert latched(folder) == {MODEL}


def test_a_leak_latches_while_the_sender_asks_what_other_nodes_have_open(agent, folder):
    agent.sender.outbox.open(problem := agent.reader.alerts.alert("blind", "another"))
    agent.sender.outbox.end(problem.key)
    spool(folder, finding())
    latching, seen = threading.Thread(target=watch(agent).latch), []

    def slowly(_):
        latching.start()
        latching.join(5)
        seen.append(latched(folder))

    agent.sender.outbox.is_open_elsewhere = slowly
    agent.sender.outbox.next(leaks=False)
    latching.join()

    assert seen == [{MODEL}]
