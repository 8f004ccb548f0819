"""A lab whose engines are forked from one process that has imported SGLang."""

import shutil
import tempfile
from pathlib import Path

from kvwatch.lab.cluster import Lab
from kvwatch.lab.process import Process

_SERVER = Path(__file__).with_name("fork_server.py")


class ForkingLab(Lab):
    """Unless its spec `saves_cpu`, its engines start as real ones do."""

    def __enter__(self):
        self._sockets = tempfile.mkdtemp()
        self._address = f"{self._sockets}/forks"
        if self.spec.saves_cpu:
            # It has no hooks, and SGLang reads some of its own variables as it is imported.
            env = {k: v for k, v in self.variables("").items() if not k.startswith("KVWATCH_")}
            command = [self.python(hooks=False), _SERVER, "serve", self._address]
            self.processes["forks"] = Process("forks", command, env, self.folder / "forks.log")
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        shutil.rmtree(self._sockets, ignore_errors=True)

    def _engine_arguments(self, name):
        _, _, *flags = usual = super()._engine_arguments(name)
        return [_SERVER, "run", self._address, *flags] if self.spec.saves_cpu else usual
