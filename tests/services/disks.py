"""A small file system in a user namespace, which a test can fill or make read-only."""

import shlex
import sys
from pathlib import Path

import pytest

from kvwatch.lab.process import Process, inherited_env, run, wait_until


class SmallDisk:
    """A context manager. Only what runs through `wrap` sees its 32 MiB at `path`."""

    def __init__(self, path):
        path.mkdir()
        self.path = path
        mount = 'mount -t tmpfs -o size=32m tmpfs "$0" && echo mounted && exec sleep 3600'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, path]
        self._holder = Process("unshare", command, inherited_env(), path.with_suffix(".log"))
        pid = self._holder.pid
        self._enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        # The way to it from outside.
        self.outside = Path(f"/proc/{pid}/root{path}")

    def __enter__(self):
        holder = self._holder
        try:
            wait_until(lambda: holder.check() or "mounted" in holder.output(), "the mount", 60)
        except BaseException:
            holder.kill()
            raise
        return self

    def __exit__(self, *_):
        self._holder.kill()

    def wrap(self, python=sys.executable):
        """Returns a program that runs `python` inside."""
        script = self.path.with_suffix(".python")
        script.write_text(f'#!/bin/sh\nexec {shlex.join([*self._enter, str(python)])} "$@"\n')
        script.chmod(0o755)
        return script

    def fill(self):
        filler = (self.outside / "filler").open("ab", buffering=0)
        with filler, pytest.raises(OSError, match="No space left"):
            for _ in range(10_000):
                filler.write(bytes(1 << 16))

    def empty(self):
        (self.outside / "filler").unlink()

    def make_read_only(self):
        """By a mount on top, as the kernel refuses while files are open. Those stay writable."""
        run(*self._enter, "mount", "--bind", "-o", "ro", self.path, self.path)

    def make_writable(self):
        run(*self._enter, "umount", "--lazy", self.path)
