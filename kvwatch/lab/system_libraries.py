"""Finds the shared libraries that the engine needs, and unpacks missing ones without root."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kvwatch.lab.process import LabError, Progress, run

# Library -> the Debian package that holds it.
REQUIRED = {
    "libibverbs.so.1": "libibverbs1",
    "libnuma.so.1": "libnuma1",
    "libcurl.so.4": "libcurl4",
}


def provide(folder: Path, progress: Progress, required: Mapping[str, str] = REQUIRED) -> str:
    """Return an LD_LIBRARY_PATH under which every required library loads."""
    missing = _missing(folder, required)
    cause = "apt-get is not available to unpack them"
    if missing and shutil.which("apt-get"):
        packages = [required[library] for library in missing]
        progress(f"Unpacking {', '.join(packages)} into {folder} (the system is not changed)")
        try:
            unpack(packages, folder)
            cause = "they do not load after unpacking"
        except LabError as error:
            cause = str(error)
        missing = _missing(folder, required)
    if missing:
        names = ", ".join(f"{library} (Debian: {required[library]})" for library in missing)
        raise LabError(f"install these system libraries: {names}; {cause}")
    return search_path(folder)


def search_path(folder: Path) -> str:
    unpacked = [*folder.glob("lib/*-linux-gnu"), *folder.glob("usr/lib/*-linux-gnu")]
    return ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, unpacked)]))


def _missing(folder: Path, required: Mapping[str, str]) -> list[str]:
    # The loader reads its search path once, at start, so each trial needs a new process.
    env = {**os.environ, "LD_LIBRARY_PATH": search_path(folder)}
    load = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])"]
    return [
        library
        for library in required
        if subprocess.run([*load, library], env=env, capture_output=True).returncode != 0
    ]


def unpack(packages: list[str], folder: Path, *, whole: bool = False) -> None:
    """Extract Debian packages, with whatever they need that the system lacks.

    `whole` adds what the system has too, for a program that looks for its data beside itself.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("lists", "archives"):
            Path(scratch, name, "partial").mkdir(parents=True)
        apt = [
            "apt-get",
            "-qq",
            f"-oDir::State::Lists={scratch}/lists",
            f"-oDir::Cache={scratch}",
            f"-oDir::Cache::Archives={scratch}/archives",
            "-oDebug::NoLocking=1",
        ]
        if whole:
            Path(scratch, "status").touch()
            apt.append(f"-oDir::State::status={scratch}/status")
        run(*apt, "update")
        run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
        for archive in Path(scratch, "archives").glob("*.deb"):
            # The C library works only with the loader of its own build, which is the system's.
            if not archive.name.startswith("libc6_"):
                run("dpkg-deb", "--extract", archive, folder)
