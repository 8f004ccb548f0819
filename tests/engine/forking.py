"""A lab whose engines are forked from one process that has imported SGLang."""

import atexit
import shutil
import tempfile
from pathlib import Path

from kvwatch.lab.process import Process
from tests.engine.steering import SteeredLab

_SERVER = Path(__file__).with_name("fork_server.py")


class _ForkServer:
    """It serves one lab after another, for as long as they would import the same."""

    def __init__(self):
        self._folder, self._process, self._serves = None, None, None

    def address(self, lab):
        # It has no hooks, and SGLang reads some of its own variables as it is imported.
        variables = lab.variables("").items()
        env = {k: v for k, v in variables if not k.startswith(("KVWATCH_", "PYTEST_"))}
        if self._serves != (wanted := (lab.spec.sglang, lab.spec.transport, env)):
            self.stop()
            self._folder, self._serves = Path(tempfile.mkdtemp()), wanted
            command = [lab.python(hooks=False), _SERVER, "serve", self._folder / "socket"]
            self._process = Process("the fork server", command, env, lab.folder / "forks.log")
        self._process.check()
        return str(self._folder / "socket")

    def stop(self):
        if self._process:
            self._process.kill()
            shutil.rmtree(self._folder, ignore_errors=True)


_forks = _ForkServer()
atexit.register(_forks.stop)


class ForkingLab(SteeredLab):
    """Unless its spec `saves_cpu`, its engines start as real ones do."""

    def _engine_arguments(self, name):
        _, _, *flags = usual = super()._engine_arguments(name)
        return [_SERVER, "run", _forks.address(self), *flags] if self.spec.saves_cpu else usual
