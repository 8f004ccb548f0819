import shutil
import sqlite3
import stat

import pytest

from kvwatch.agent.config import credentials
from kvwatch.agent.config.schema import Config
from kvwatch.agent.intake import intake
from kvwatch.agent.intake.intake import QUIET_S
from kvwatch.agent.loops import STUCK_AFTER_S, Loop
from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.core.messages import FormatError, InputError
from tests.unit.agent.built import Agent
from tests.unit.agent.node import disk_error, force, latched, rank, spool, stored, tick
from tests.unit.samples import MODEL, finding
from tests.unit.servers import Deployment


def test_a_spooled_leak_latches_its_model_and_no_other(agent, folder):
    rank(folder, model="bystander", engine="node-1:2")
    spool(folder, leak := finding())

    agent.monitor.step()
    agent.take_findings()

    assert latched(folder) == {MODEL}
    assert agent.switch.control.latches[MODEL].finding_id == leak.id
    assert [(f["id"], f["action"]) for f in stored(agent)] == [(leak.id, "disable")]
    assert not any(folder.spool.iterdir())


def test_a_finding_that_is_delivered_again_counts_once_and_undoes_no_enable(agent, folder):
    spool(folder, leak := finding())
    force(agent)

    spool(folder, leak)
    agent.take_findings()

    assert (len(stored(agent)), latched(folder)) == (1, set())


def test_retries_and_other_signs_of_one_leak_make_one_incident(agent, folder):
    spool(folder, *(finding(time=at) for at in range(5)), finding(Kind.CANARY_LEAK, time=9000))
    spool(folder, finding(Kind.BLIND, time=9001), finding(Kind.BLIND, time=9700))
    force(agent)
    agent.intake.report(finding(time=9701))

    assert [f["incident"] for f in stored(agent)] == [1, 1, 1, 1, 1, 1, 2, 2, 3]


def test_on_a_serving_model_a_quiet_spell_ends_an_incident(agent):
    for pause_s in (0, QUIET_S - 1, QUIET_S):
        tick(agent, pause_s)
        agent.intake.report(finding(Kind.BLIND))

    assert [f["incident"] for f in stored(agent)] == [1, 1, 2]


def test_starting_an_agent_does_not_tighten_an_observing_engine(agent, folder):
    rank(folder, Mode.OBSERVE)
    agent.monitor.step()

    agent.intake.report(finding(mode=Mode.OBSERVE))
    agent.intake.report(finding(Kind.CANARY_LEAK))

    assert latched(folder) == set()
    assert {f["action_if_enforced"] for f in stored(agent)} == {"disable"}


def test_what_was_found_under_the_old_mode_is_judged_under_it(start, folder):
    agent = start(mode="observe")
    spool(folder, finding(mode=Mode.OBSERVE))

    agent.settings.set_mode(Mode.ENFORCE, "me")
    agent.take_findings()

    assert latched(folder) == set()


def test_the_mode_survives_a_restart_unless_a_setting_names_another(start):
    start().settings.set_mode(Mode.BLOCK, "me")

    assert start().reader.inventory.mode_of() is Mode.BLOCK
    assert start(mode="observe").reader.inventory.mode_of() is Mode.OBSERVE


@pytest.mark.parametrize(
    "mishap",
    [
        lambda folder: None,
        lambda folder: folder.control.unlink(),
        lambda folder: folder.control.write_text("{"),
        lambda folder: folder.control.write_text('{"format": 1, "mode": null, "latches": {}}'),
        lambda folder: shutil.rmtree(folder.private),
    ],
    ids=["none", "file deleted", "file damaged", "file emptied", "database deleted"],
)
def test_a_latch_survives_a_restart_and_the_loss_of_either_copy(start, folder, mishap):
    start().switch.disable(MODEL, "me", "leak")
    mishap(folder)

    assert start().switch.is_disabled(MODEL)
    assert latched(folder) == {MODEL}


def test_a_running_agent_restores_the_control_file_and_says_so(agent, folder):
    agent.switch.disable(MODEL, "me", "leak")
    folder.control.unlink()

    agent.monitor.step()

    assert latched(folder) == {MODEL}
    assert [f["kind"] for f in stored(agent)] == ["blind"]


def test_an_unreadable_latch_with_no_other_copy_stops_the_start_and_is_kept(start, folder):
    folder.control.write_text('{"format": 2}')

    with pytest.raises(FormatError, match="may hold a latch"):
        start()
    assert folder.control.read_text() == '{"format": 2}'


def test_a_database_of_a_later_release_is_refused_untouched(start, folder):
    folder.private.mkdir()
    database = folder.private / "kvwatch.db"
    sqlite3.connect(database).execute("PRAGMA user_version = 99").connection.close()
    before = database.read_bytes()

    with pytest.raises(FormatError, match="schema 99"):
        start()
    assert database.read_bytes() == before


def test_a_broken_database_holds_up_no_latch_and_loses_no_finding(agent, folder, monkeypatch):
    spool(folder, finding())
    with monkeypatch.context() as broken:
        broken.setattr(agent.db, "_query", disk_error)
        broken.setattr(agent.db, "save_state", disk_error)
        broken.setattr(agent.db, "add", disk_error)
        with pytest.raises(OSError, match="No space"):
            agent.take_findings()
    assert latched(folder) == {MODEL}

    agent.take_findings()

    assert len(stored(agent)) == 1
    assert agent.db.state().model(MODEL).trips
    assert [event["action"] for event in agent.db.events(10)] == ["disable"]


def test_on_a_full_disk_a_disable_holds_and_an_enable_fails(agent, folder, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(agent.switch.file, "write", disk_error)
        with pytest.raises(OSError, match="No space"):
            agent.intake.report(finding())
        with pytest.raises(OSError, match="No space"):
            force(agent)
        assert agent.switch.is_disabled(MODEL)

    agent.take_findings()

    assert (latched(folder), len(stored(agent))) == ({MODEL}, 1)
    assert agent.db.state().model(MODEL).trips
    assert [event["action"] for event in agent.db.events(10)] == ["disable"]


@pytest.mark.parametrize("content", ["", "{", '{"format": 9}', '{"format": 1, "kind": "new"}'])
def test_a_bad_spool_record_is_set_aside_and_holds_up_no_other(agent, folder, content):
    (folder.spool / "0-bad.json").write_text(content)
    spool(folder, finding())

    agent.take_findings()

    assert sorted(f["kind"] for f in stored(agent)) == ["blind", "unwritten_pages"]
    assert [path.read_text() for path in folder.spool.iterdir()] == [content]


def test_a_finding_that_breaks_the_agent_is_set_aside_and_holds_up_no_other(agent, folder):
    spool(folder, finding(Kind.DOUBLE_FREE, time=1), finding(time=2))
    agent.intake.judge.gpus.attach = lambda found, _: 1 / 0 if found.time == 1 else found

    agent.take_findings()

    assert [f["kind"] for f in stored(agent)] == ["blind", "unwritten_pages"]
    assert [path.suffix for path in folder.spool.iterdir()] == [".unreadable"]


def test_a_leak_that_could_not_be_opened_at_first_still_latches(agent, folder, monkeypatch):
    spool(folder, finding())
    with monkeypatch.context() as broken:
        broken.setattr(intake, "_read", disk_error)
        agent.take_findings()
        agent.take_findings()
    assert latched(folder) == set()

    agent.take_findings()

    assert latched(folder) == {MODEL}
    assert [f["kind"] for f in stored(agent)] == ["blind", "unwritten_pages"]


def test_a_loop_that_hangs_shows_and_one_that_fails_does_not(clock):
    loop = Loop(disk_error, list, clock)
    for waited_s, is_stuck in ((STUCK_AFTER_S, False), (STUCK_AFTER_S + 1, True)):
        assert not loop.attempt()
        clock.now += waited_s
        assert loop.is_stuck == is_stuck


def test_a_finding_is_not_listed_before_its_latch_is_set(agent, monkeypatch):
    listed = []
    monkeypatch.setattr(
        agent.switch,
        "disable",
        lambda *_, **__: listed.append(agent.lists.own_findings(9)),
    )

    agent.intake.report(finding())

    assert (listed, len(agent.lists.own_findings(9))) == ([[]], 1)


def test_two_agents_cannot_share_a_folder(agent, folder):
    with pytest.raises(InputError, match="another agent"):
        Agent(Config(), folder, Deployment().client())


def test_the_admin_token_is_made_once_and_only_its_owner_can_read_it(start, folder):
    path = credentials.token_path(folder, credentials.ADMIN)
    start()
    token = path.read_text().strip()

    assert start().settings.keyring.find(token.encode()).name == "admin"
    assert stat.S_IMODE(path.stat().st_mode) & 0o777 == 0o600
    assert stat.S_IMODE(folder.private.stat().st_mode) & 0o777 == 0o700


def test_an_emptied_token_file_opens_nothing(start, folder):
    start()
    credentials.token_path(folder, credentials.ADMIN).write_text("\n")

    with pytest.raises(InputError, match="fewer than 16"):
        start()
