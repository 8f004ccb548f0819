"""kvwatch as users install it: from a built wheel or a git URL, outside the checkout."""

import functools
import shutil
import sys
from pathlib import Path

from kvwatch.lab.process import run, uv

CHECKOUT = Path(__file__).parents[2]


class Installs:
    def __init__(self, folder):
        self._folder = folder
        self._pythons = {}

    @functools.cached_property
    def _copy(self):
        """The working tree as it is, committed or not."""
        copy = self._folder / "source"
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(CHECKOUT / "kvwatch", copy / "kvwatch", ignore=ignored)
        for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(CHECKOUT / name, copy)
        return copy

    @functools.cached_property
    def wheel(self):
        uv("build", "--python", sys.executable, "--out-dir", self._folder / "dist", self._copy)
        return str(next((self._folder / "dist").glob("*.whl")))

    @functools.cached_property
    def git(self):
        git = ["git", "-C", self._copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        run(*git, "init")
        run(*git, "add", ".")
        run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "test")
        return f"git+{self._copy.as_uri()}"

    def python(self, source):
        """The interpreter of a fresh environment that holds only kvwatch and its requirements."""
        if source not in self._pythons:
            venv = self._folder / f"venv-{source}"
            uv("venv", "--no-project", "--python", sys.executable, venv)
            uv("pip", "install", "--python", venv / "bin" / "python", getattr(self, source))
            self._pythons[source] = venv / "bin" / "python"
        return self._pythons[source]
