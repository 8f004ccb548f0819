"""Checks the tokens of canary probes, on the one rank that reads the key and the clock."""

import time
from collections.abc import Iterable

from kvwatch.core import probe_tokens
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher


class ProbeAuth:
    def __init__(self, watcher: ControlWatcher) -> None:
        self._watcher = watcher
        # Request id -> when it expires. Only the key's holders can add to it.
        self._taken: dict[str, int] = {}

    def take(self, request_id: object, token_ids: Iterable[int] | None) -> bool:
        """Whether the id is an unused token for this prompt. Call it while the model serves too,
        or a logged one could be sent again."""
        if not (isinstance(request_id, str) and request_id.startswith(probe_tokens.PREFIX)):
            return False
        now, watcher = time.time(), self._watcher
        held = probe_tokens.read(request_id, watcher.key, watcher.model, now)
        if held is None or token_ids is None or request_id in self._taken:
            return False
        if probe_tokens.digest(token_ids) != held.prompt_digest:
            return False
        if len(self._taken) % 256 == 255:
            self._taken = {name: until for name, until in self._taken.items() if until >= now}
        self._taken[request_id] = held.expires
        return True
