"""A lab whose engines, routes and pairs a test chooses."""

from kvwatch.lab.cluster import Lab
from kvwatch.lab.process import HOST, free_port


class SteeredLab(Lab):
    def __init__(self, *args):
        super().__init__(*args)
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

    def _engine_arguments(self, name):
        return [*super()._engine_arguments(name), *self._own_flags.get(name, ())]
