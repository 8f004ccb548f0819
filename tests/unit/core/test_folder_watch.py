import concurrent.futures
import ctypes
import shutil
from types import SimpleNamespace

import pytest

from kvwatch.core import folder_watch
from kvwatch.core.folder import write_atomically
from kvwatch.core.folder_watch import FolderWatch

PATIENCE_S = 10


@pytest.fixture
def watched(tmp_path):
    (tmp_path / "watched").mkdir()
    return tmp_path / "watched"


@pytest.fixture
def begin_wait(watched, monkeypatch):
    """Only an event can end one of these waits within the test's patience."""
    monkeypatch.setattr(folder_watch, "LONGEST_WAIT_S", 2 * PATIENCE_S)
    watch = FolderWatch(watched)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield lambda: pool.submit(watch.wait)


def ends(wait, within_s=PATIENCE_S):
    return wait in concurrent.futures.wait([wait], within_s).done


def write(folder):
    write_atomically(folder / "file", b"", durable=False)


def test_the_first_wait_ends_at_once_as_a_file_may_have_come_before_it(begin_wait):
    assert ends(begin_wait())


def test_a_wait_lasts_until_a_file_comes(watched, begin_wait):
    begin_wait().result()

    for _ in range(2):
        wait = begin_wait()
        assert not ends(wait, within_s=0.1)
        write(watched)
        assert ends(wait)
        assert wait.result() == ["file"]


def test_a_file_that_comes_between_two_waits_ends_the_second(watched, begin_wait):
    begin_wait().result()
    write(watched)

    assert ends(begin_wait())


def test_a_folder_that_is_made_anew_is_watched_anew(watched, begin_wait):
    begin_wait().result()
    wait = begin_wait()
    shutil.rmtree(watched)
    assert ends(wait)
    assert ends(begin_wait())

    watched.mkdir()
    assert ends(begin_wait())
    wait = begin_wait()
    assert not ends(wait, within_s=0.1)
    write(watched)
    assert ends(wait)


def test_a_wait_ends_without_an_event_too(watched, begin_wait, monkeypatch):
    monkeypatch.setattr(folder_watch, "LONGEST_WAIT_S", 0.01)
    begin_wait().result()

    assert ends(begin_wait())


@pytest.mark.parametrize("libc", [{}, {"inotify_init1": lambda _flags: -1}])
def test_without_inotify_it_polls(watched, monkeypatch, libc):
    slept = []
    monkeypatch.setattr(ctypes, "CDLL", lambda _name: SimpleNamespace(**libc))
    monkeypatch.setattr(folder_watch, "time", SimpleNamespace(sleep=slept.append))

    FolderWatch(watched).wait()

    assert slept == [folder_watch.POLL_S]
