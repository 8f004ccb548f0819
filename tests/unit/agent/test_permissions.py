"""Who can clear a latch. The agent is made out to be another user than the folder's owner."""

import os
import stat
from pathlib import Path

import pytest

from kvwatch.agent.storage import disk
from kvwatch.core.folder import Folder
from kvwatch.core.messages import InputError
from tests.unit.agent.node import rank, stored, tick

STRANGER = 54_321


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def public(tmp_path):
    """A folder in a place such as /var/tmp."""
    folder = Folder(tmp_path / "var-tmp/kvwatch")
    folder.create()
    folder.root.parent.chmod(0o1777)
    return folder


@pytest.fixture
def strangers(public, monkeypatch):
    lstat = Path.lstat

    def owned(path):
        fields = list(lstat(path))
        fields[stat.ST_UID] = fields[stat.ST_GID] = STRANGER
        return os.stat_result(fields) if path == public.root else lstat(path)

    monkeypatch.setattr(Path, "lstat", owned)
    monkeypatch.setattr(Path, "is_mount", lambda _: False)
    return public


def test_a_folder_that_anyone_can_write_is_closed_and_engines_keep_their_way_in(start, folder):
    for path in (folder.root, folder.spool, folder.engines):
        path.chmod(0o777)

    agent = start()
    tick(agent)

    assert mode_of(folder.root) == 0o775
    assert mode_of(folder.spool) == mode_of(folder.engines) == 0o1777
    assert stored(agent) == []


def test_one_that_is_opened_later_is_closed_again(agent, folder):
    folder.root.chmod(0o777)

    tick(agent)

    assert mode_of(folder.root) == 0o775


def test_one_that_cannot_be_closed_pages(start, folder, pages, monkeypatch):
    folder.root.chmod(0o777)
    monkeypatch.setattr(disk, "_change_mode", lambda *_, **__: None)

    agent = start()
    tick(agent)
    assert pages.classes() == []

    rank(folder)
    tick(agent)

    assert pages.classes() == ["blind"]
    assert "any user can delete a latch" in pages.titles()[0]


def test_an_engine_guards_a_volume_that_the_agent_may_not_change(start, folder, pages, monkeypatch):
    folder.root.chmod(0o777)
    monkeypatch.setattr(disk, "_change_mode", lambda *_, **__: None)
    agent = start()

    folder.guard()
    rank(folder)
    tick(agent)

    assert (mode_of(folder.root), pages.classes()) == (0o1777, [])


def test_in_a_public_place_the_group_may_make_a_spool_but_not_replace_the_latch(public, folder):
    assert disk.secure(public) is disk.secure(folder) is None

    assert (mode_of(public.root), mode_of(public.spool)) == (0o3770, 0o2770)
    assert mode_of(folder.root) == 0o2770


def test_a_folder_that_a_stranger_made_is_refused(strangers, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER + 1)

    with pytest.raises(InputError, match=f"belongs to the user {STRANGER}"):
        disk.secure(strangers)


def test_a_folder_that_an_engine_of_the_same_group_made_is_used(strangers, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER + 1)
    monkeypatch.setattr(os, "getgroups", lambda: [STRANGER])

    assert disk.secure(strangers) is None


def test_an_agent_that_is_root_takes_the_folder_and_its_group_can_read(strangers, monkeypatch):
    owners = []
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os, "chown", lambda *arguments, **_: owners.append(arguments))
    strangers.root.chmod(0o700)

    disk.secure(strangers)

    assert (owners, mode_of(strangers.root) & 0o777) == ([(strangers.root, 0, -1)], 0o750)
