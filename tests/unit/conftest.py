import pytest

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
