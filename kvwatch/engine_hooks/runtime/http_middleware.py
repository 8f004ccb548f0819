"""Answers 503 from the HTTP process while the model is disabled.

The scheduler refuses too, but by then a streaming response has already begun with status 200.
"""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from kvwatch.core import probe_tokens
from kvwatch.engine_hooks.runtime.control_watcher import REFUSAL, ControlWatcher

_Message = MutableMapping[str, Any]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, Any, _Send], Awaitable[None]]

_SCHEDULER_TIMEOUT_S = 30.0
_BODY = json.dumps({"error": {"message": REFUSAL, "type": "model_disabled", "code": 503}}).encode()
_HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_BODY))]


@dataclass(frozen=True)
class Routes:
    """Where an engine takes inference requests, and two fields of their bodies."""

    paths: frozenset[str]
    request_id: bytes
    # Only one half of a prefill/decode request has it.
    handoff_id: bytes


class DisabledModelMiddleware:
    """ASGI middleware. Health, metrics and administration stay open."""

    def __init__(self, app: _App, watcher: ControlWatcher, routes: Routes) -> None:
        self._app = app
        self._watcher = watcher
        self._routes = routes
        named = (routes.request_id, probe_tokens.PREFIX.encode())
        self._request_id = re.compile(rb'"%s": ?"(%s[0-9a-f-]{1,128})"' % named)

    async def __call__(self, scope: _Message, receive: Any, send: _Send) -> None:
        if not (self._watcher.control.disabled and self._asks_for_inference(scope)):
            await self._app(scope, receive, send)
            return
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        body = b"".join(part.get("body", b"") for part in parts)
        if self._has_probe_token(body):

            async def replay() -> Any:
                return parts.pop(0) if parts else await receive()

            await self._app(scope, replay, send)
            return
        await send({"type": "http.response.start", "status": 503, "headers": [*_HEADERS]})
        await send({"type": "http.response.body", "body": _BODY})
        if b'"%s"' % self._routes.handoff_id in body:
            await self._show_to_scheduler(scope, parts)

    def _has_probe_token(self, body: bytes) -> bool:
        """The scheduler also checks that it is unused, and that it is for this prompt."""
        watcher, match = self._watcher, self._request_id.search(body)
        request_id = match[1].decode() if match else ""
        return probe_tokens.read(request_id, watcher.key, watcher.model, time.time()) is not None

    async def _show_to_scheduler(self, scope: _Message, parts: list[_Message]) -> None:
        """It refuses the request again, and frees its other half. The answer goes nowhere."""

        async def replay() -> _Message:
            # Like a patient client: a disconnect would cancel the request on its way there.
            return parts.pop(0) if parts else await asyncio.Future[_Message]()

        async def discard(_message: _Message) -> None:
            pass

        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._app(scope, replay, discard), _SCHEDULER_TIMEOUT_S)

    def _asks_for_inference(self, scope: _Message) -> bool:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        return scope.get("method") in ("POST", "PUT") and path in self._routes.paths
