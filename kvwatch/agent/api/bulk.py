"""Answers that take long to make or to send, kept from holding up `/readyz` and `disable`."""

import asyncio
import concurrent.futures
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping

from fastapi.encoders import jsonable_encoder
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from kvwatch.agent.process.urgency import give_way

JSON = "application/json"
_PIECE_BYTES = 1 << 16
# Between two answers to a crowd. Sent all at once, they would fill the server's loop.
_GAP_S = 0.004
_SEND_S = 120.0


class Turns:
    """One thread makes these answers in turn, so that they have one share of the interpreter."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "reads")
        self._busy = asyncio.Lock()
        self._next: dict[object, asyncio.Future[list[bytes]]] = {}
        self._callers = 0
        self._door = asyncio.Lock()

    async def shared(self, key: object, make: Callable[[], Iterable[bytes]]) -> list[bytes]:
        """Callers with one key share an answer, but never one that was begun before they asked.

        It stays in pieces, as no other thread runs while megabytes are joined.
        """
        if key not in self._next:
            self._next[key] = asyncio.ensure_future(self._in_turn(key, make))
        self._callers += 1
        try:
            content = await asyncio.shield(self._next[key])
            async with self._door:
                await asyncio.sleep(_GAP_S if self._callers > 1 else 0)
            return content
        finally:
            self._callers -= 1

    async def _in_turn(self, key: object, make: Callable[[], Iterable[bytes]]) -> list[bytes]:
        def politely() -> list[bytes]:
            give_way()
            return list(make())

        async with self._busy:
            # Nothing is made while a crowd still waits for the last answer to be sent.
            async with self._door:
                del self._next[key]
            return await asyncio.wrap_future(self._thread.submit(politely))


class Pieces(StreamingResponse):
    """Sent as fast as the caller reads, so that a slow one has no copy in memory."""

    def __init__(
        self,
        content: list[bytes] | Iterator[bytes],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        done: Callable[[], object] | None = None,
    ) -> None:
        self._done = done
        if isinstance(content, list):
            headers = {**(headers or {}), "Content-Length": str(sum(map(len, content)))}
        pieces = _cut(content) if isinstance(content, list) else content
        super().__init__(pieces, headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(asyncio.TimeoutError):  # the server then hangs up
                await asyncio.wait_for(super().__call__(scope, receive, send), _SEND_S)
        finally:
            if self._done:  # freeing a large file takes its time
                await asyncio.to_thread(self._done)


async def _cut(pieces: list[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), _PIECE_BYTES):
            yield piece[start : start + _PIECE_BYTES]
            await asyncio.sleep(0)


def json_pieces(document: Mapping[str, object]) -> Iterator[bytes]:
    """Lists and iterators go item by item, as one call of the encoder lets no other thread run."""
    texts, size = ["{"], 0
    for place, (name, value) in enumerate(document.items()):
        texts.append(f"{',' if place else ''}{_encode(name)}:")
        if not isinstance(value, list | Iterator):
            texts.append(_encode(value))
            continue
        texts.append("[")
        for number, item in enumerate(value):
            texts.append(f"{',' if number else ''}{_encode(item)}")
            if (size := size + len(texts[-1])) >= _PIECE_BYTES:
                yield "".join(texts).encode(errors="replace")
                texts, size = [], 0
                give_way()
        texts.append("]")
    yield "".join([*texts, "}"]).encode(errors="replace")


_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=jsonable_encoder
).encode
