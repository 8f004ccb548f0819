import shutil

import pytest

from kvwatch.lab.environment import cache_folder
from kvwatch.lab.process import LabError, run


@pytest.fixture
def conda_forge():
    """Finds a program on the PATH, or else installs its package into the lab's cache."""

    def program(name, package):
        prefix = cache_folder() / "programs" / package.replace("=", "-")
        if found := shutil.which(name) or shutil.which(name, path=prefix / "bin"):
            return found
        if not shutil.which("micromamba"):
            raise LabError(f"put {name} on the PATH, or micromamba, which then installs {package}")
        channel = ("--override-channels", "--channel", "conda-forge")
        run("micromamba", "create", "--yes", "--no-deps", "--prefix", prefix, *channel, package)
        return prefix / "bin" / name

    return program
