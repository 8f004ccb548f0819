"""A lab whose engines, routes and pairs a test chooses."""

import shutil

from kvwatch.lab import environment
from kvwatch.lab.cluster import TRANSPORT_PACKAGES, Lab
from kvwatch.lab.process import HOST, free_port, run


class SteeredLab(Lab):
    def __init__(self, *args, hooks_source=None):
        """The hooks are installed from `hooks_source` as users do it, if that is given."""
        super().__init__(*args)
        self._hooks_source = hooks_source
        self._own_flags = {}

    def pairing(self, room, prefill="prefill"):
        """The fields that the router would add to both halves of a request."""
        port = self._bootstrap_ports[prefill]
        return {"bootstrap_host": HOST, "bootstrap_port": port, "bootstrap_room": room}

    def add(self, pools, *, hooks=None, flags=()):
        """Start more engines, named by their role and a number, such as "decode2"."""
        for name, tokens in pools.items():
            self._pools[name], self._own_flags[name] = tokens, flags
            self.ports[name] = free_port()
        self.start(*pools, hooks=hooks)

    def remove(self, *added):
        self.route(*self.roles)
        for name in added:
            self.processes.pop(name).kill()

    def route(self, *engines):
        """Start a fresh router before these engines."""
        if engines != self._routed:
            self._routed = engines
            self.start()

    def restart_with_hooks(self, role, source):
        """The other engines keep those that they have imported."""
        self.processes[role].terminate()
        run(self.python(), "-m", "pip", "install", "--no-deps", "--force-reinstall", source)
        self.start(role)

    def python(self, hooks=None):
        hooks = self.spec.hooks if hooks is None else hooks
        if hooks and self._hooks_source and hooks not in self._overlays:
            folder, packages = self.folder / "venv-hooks", TRANSPORT_PACKAGES[self.spec.transport]
            shutil.rmtree(folder, ignore_errors=True)
            python = self._overlays[hooks] = environment.overlay(
                folder, self._environment.python, (*packages, "pip"), hooks=False
            )
            run(python, "-m", "pip", "install", "--no-deps", self._hooks_source)
        return super().python(hooks)

    def _engine_arguments(self, name):
        return [*super()._engine_arguments(name), *self._own_flags.get(name, ())]
