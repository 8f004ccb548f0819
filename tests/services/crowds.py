"""Callers that hold an agent's connections and ask nothing of it."""

import contextlib
import socket
import ssl
from urllib.parse import urlsplit

# What each kind sends before it stalls.
OPENINGS = {
    "idle": b"",
    "half a header": b"GET /healthz HTTP/1.1\r\nHost: a\r\nX-Slow: ",
    "half a body": b"POST /v1/mode HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n{",
    "unread answers": b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n" * 3,
}
HALF_A_HANDSHAKE = b"\x16\x03\x01\x20\x00\x01"


class Crowd(contextlib.ExitStack):
    def __init__(self, url):
        super().__init__()
        self.members = []
        self._address = (urlsplit(url).hostname, urlsplit(url).port)

    def join(self, count, opening=b"", tls: ssl.SSLContext | None = None):
        for _ in range(count):
            member = self.enter_context(socket.create_connection(self._address, timeout=30))
            if tls:
                member = tls.wrap_socket(member, server_hostname=self._address[0])
                self.enter_context(member)
            with contextlib.suppress(ConnectionError):
                member.sendall(opening)
            self.members.append(member)

    def drip(self):
        for member in list(self.members):
            try:
                member.send(b" ")
            except OSError:
                self.members.remove(member)
                member.close()
