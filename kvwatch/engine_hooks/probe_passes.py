"""Checks the passes of canary probes, on the one rank that reads the key and the clock."""

import time
from collections.abc import Callable
from typing import Any

from kvwatch.core import passes
from kvwatch.engine_hooks.latch import LatchWatcher

# The verdict reaches the other ranks in a field that the engine copies to the request.
_ADMITTED = "kvwatch-admitted"


def is_admitted(req: Any) -> bool:
    return bool(getattr(req, "routing_key", None) == _ADMITTED)


class ProbePasses:
    def __init__(self, watcher: LatchWatcher, clock: Callable[[], float] = time.time) -> None:
        self._watcher = watcher
        self._clock = clock
        # Request id -> when it expires. Only the key's holders can add to it.
        self._taken: dict[str, int] = {}

    def inspect(self, message: Any) -> None:
        """Passes are used up while the model serves too, or a logged one could be sent again."""
        batch = getattr(message, "batch", None)
        for request in batch if isinstance(batch, list) else [message]:
            if self._take(request):
                request.routing_key = _ADMITTED
            elif is_admitted(request):  # a client's own claim
                request.routing_key = None

    def _take(self, message: Any) -> bool:
        """Whether this is a request with an unused pass for its own prompt."""
        request_id = getattr(message, "rid", None)
        if not (isinstance(request_id, str) and request_id.startswith(passes.PREFIX)):
            return False
        now, watcher = self._clock(), self._watcher
        held = passes.read(request_id, watcher.keys.key, watcher.model, now)
        token_ids = getattr(message, "input_ids", None)
        if held is None or token_ids is None or request_id in self._taken:
            return False
        if passes.digest(token_ids) != held.prompt_digest:
            return False
        if len(self._taken) % 256 == 255:
            self._taken = {name: until for name, until in self._taken.items() if until >= now}
        self._taken[request_id] = held.expires
        return True
