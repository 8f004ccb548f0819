"""Bounds a whole HTTP exchange in time and in size. httpx bounds only each read."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import httpx

MAX_ANSWER_MIB = 16


class UnusableAnswerError(httpx.TransportError):
    """Its text quotes nothing of the answer."""


def cause(error: httpx.HTTPError) -> str:
    """Other errors' texts can quote what the server sent."""
    return str(error) if isinstance(error, UnusableAnswerError) else type(error).__name__


def fresh_connections(**options: Any) -> httpx.HTTPTransport:
    """Keeps no connection, so a balancer chooses anew each time. It uses no proxy."""
    return httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0), **options)


class Bounded(httpx.BaseTransport):
    """Makes a request's read time-out the deadline for all that follows connecting.

    On a connection that `inner` has kept, the deadline is looked at only between parts of the body.
    """

    def __init__(self, inner: httpx.BaseTransport, max_mib: int = MAX_ANSWER_MIB) -> None:
        self._inner = inner
        self._max_mib = max_mib

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        deadline = _Deadline(request.extensions.get("timeout", {}).get("read"))
        request.extensions = {**request.extensions, "trace": deadline.trace}
        # A few compressed kilobytes can unpack to gigabytes.
        request.headers["Accept-Encoding"] = "identity"
        try:
            with deadline.enforced():
                response = self._inner.handle_request(request)
        except BaseException:
            deadline.cancel()
            raise
        body = _Body(response, deadline, self._max_mib)
        return httpx.Response(
            response.status_code,
            headers=response.headers,
            stream=body,
            extensions=response.extensions,
        )

    def close(self) -> None:
        self._inner.close()


class _Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._began = time.monotonic()
        self._resources = contextlib.ExitStack()

    def trace(self, event: str, details: dict[str, Any]) -> None:
        """httpcore calls it at each step. Shutting the socket down wakes whatever waits on it."""
        if event == "connection.connect_tcp.complete" and self._seconds is not None:
            self._began, stream = time.monotonic(), details["return_value"]
            try:
                # A copy, because TLS takes the original over.
                connection = self._resources.enter_context(stream.get_extra_info("socket").dup())
            except OSError as error:
                stream.close()
                raise httpx.ConnectError(str(error)) from None
            timer = threading.Timer(self._seconds, _hang_up, [connection])
            timer.daemon = True
            timer.start()
            self._resources.callback(timer.join)
            self._resources.callback(timer.cancel)

    def check(self) -> None:
        if self._seconds is not None and time.monotonic() - self._began >= self._seconds:
            raise httpx.ReadTimeout("the deadline has passed")

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Tells a hang-up at the deadline from an answer that the server broke off."""
        try:
            yield
        except httpx.ConnectTimeout:
            raise
        except httpx.TransportError:
            self.check()
            raise

    def cancel(self) -> None:
        self._resources.close()


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Body(httpx.SyncByteStream):
    def __init__(self, response: httpx.Response, deadline: _Deadline, max_mib: int) -> None:
        self._response = response
        self._deadline = deadline
        self._max_mib = max_mib

    def __iter__(self) -> Iterator[bytes]:
        stream, size = self._response.stream, 0
        assert isinstance(stream, httpx.SyncByteStream)
        if self._response.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
            raise UnusableAnswerError("its answer is compressed, which was not asked for")
        with self._deadline.enforced():
            for chunk in stream:
                self._deadline.check()
                if (size := size + len(chunk)) > self._max_mib << 20:
                    raise UnusableAnswerError(
                        f"its answer is larger than the limit of {self._max_mib} MiB"
                    )
                yield chunk
        self._deadline.check()  # an answer of unstated length ends quietly at the hang-up

    def close(self) -> None:
        self._deadline.cancel()
        self._response.close()
