"""Runs the short-lived programs that build a lab."""

import shutil
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from kvwatch.core.errors import KvwatchError

Progress = Callable[[str], None]


class LabError(KvwatchError):
    """The lab could not be built or started, or one of its processes died."""


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Return the command's output, or raise with the end of it."""
    done = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        output = "\n".join((done.stdout + done.stderr).strip().splitlines()[-15:])
        raise LabError(f"{Path(command[0]).name} exited {done.returncode}:\n{output}")
    return done.stdout


def uv(*arguments: str | Path) -> str:
    try:
        from uv import find_uv_bin

        program: str | None = find_uv_bin()
    except ImportError:
        program = shutil.which("uv")
    if program is None:
        raise LabError("the lab needs uv: run `pip install uv`")
    return run(program, *arguments)
