import signal

import pytest

from kvwatch.cli.main import main
from kvwatch.core.folder import Folder
from tests.unit.samples import Clock


@pytest.fixture
def folder():
    folder = Folder.from_environment()
    folder.create()
    return folder


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def kvwatch(capsys, monkeypatch):
    # The lab's commands would keep their handler after the test.
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def kvwatch(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return kvwatch
