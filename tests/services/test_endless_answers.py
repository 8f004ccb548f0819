"""Addresses that drip, or answer without end, on real sockets."""

import contextlib
import gzip
import json
import socketserver
import threading

import httpx
import pytest

from kvwatch.engines import discovery, http
from kvwatch.engines.transport import Bounded, fresh_connections
from kvwatch.lab.process import HOST
from tests.services.certificates import Certificates

_OK = b"HTTP/1.1 200 OK\r\n"
_LATE, _LARGE = "no answer within", "larger than the limit of 16 MiB"
# What it sends first, what it then repeats, the pause between repeats, and the cause to be named.
ANSWERS = {
    "headers that drip": (_OK + b"X-A: ", b"a", 0.02, _LATE),
    "endless interim answers": (b"", b"HTTP/1.1 102 Processing\r\n\r\n", 0.02, _LATE),
    "a body that drips": (_OK + b"Content-Length: 99999\r\n\r\n", b" ", 0.02, _LATE),
    "a whole document, then a drip": (_OK + b'\r\n{"workers": []}', b" ", 0.02, _LATE),
    "a body without end": (_OK + b"\r\n[", b"0," * 2**19, 0, _LARGE),
    "a body that unpacks without end": (
        _OK + b"Content-Encoding: gzip\r\n\r\n",
        gzip.compress(b" " * 2**20),
        0.02,
        "compressed",
    ),
}


class Endless(socketserver.ThreadingTCPServer):
    """It gives up after 200 repeats, so a reader without limits fails a test and ends."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, first, repeated, pause_s, tls=None):
        super().__init__((HOST, 0), None)
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.server_address[1]}"
        self.hung_up = threading.Event()
        self._answer = (first, repeated, pause_s, tls)
        self._closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self.shutdown()
        self.server_close()

    def finish_request(self, connection, _):
        first, repeated, pause_s, tls = self._answer
        try:
            with tls.wrap_socket(connection, server_side=True) if tls else connection as peer:
                peer.recv(65536)
                peer.sendall(first)
                for _ in range(200):
                    peer.sendall(repeated)
                    self._closing.wait(pause_s)
        except OSError:
            self.hung_up.set()


@contextlib.contextmanager
def endless(name, monkeypatch):
    *answer, cause = ANSWERS[name]
    if cause == _LATE:
        monkeypatch.setattr(http, "_LOOKUP_TIMEOUT_S", 0.2)
    with Endless(*answer) as server:
        yield server, cause
        assert server.hung_up.wait(10)


@pytest.mark.parametrize("flag", ["--router", "--engine"])
@pytest.mark.parametrize("name", ANSWERS)
def test_check_hangs_up_and_cannot_tell(kvwatch, monkeypatch, name, flag):
    with endless(name, monkeypatch) as (server, cause):
        status, out, _ = kvwatch("check", flag, server.url, "--json")

    assert status == 3
    assert any(cause in result["detail"] for result in json.loads(out)["results"])


def test_the_deadline_holds_under_tls(tmp_path):
    certificates = Certificates(tmp_path)
    transport = Bounded(fresh_connections(verify=certificates.for_client()))

    with (
        Endless(*ANSWERS["headers that drip"][:3], certificates.for_server()) as server,
        httpx.Client(transport=transport) as http,
    ):
        with pytest.raises(httpx.ReadTimeout):
            http.get(server.url, timeout=httpx.Timeout(0.5, connect=30))
        assert server.hung_up.wait(10)


def test_a_survey_of_many_slow_engines_ends_and_names_each(monkeypatch):
    monkeypatch.setattr(discovery, "_DEADLINE_S", 0.3)
    with (
        endless("a body that drips", monkeypatch) as (server, _),
        contextlib.closing(http.Client(None)) as reader,
    ):
        urls = [f"{server.url}/{number}" for number in range(300)]
        found = discovery.survey(reader, None, urls)

    assert list(found.unreadable) == urls
    assert "it was not asked" in found.unreadable[urls[-1]]
