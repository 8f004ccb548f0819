"""The addresses at which an engine is looked for."""

import socket

import pytest

from kvwatch.agent.config.schema import Config
from kvwatch.agent.inventory import locate
from kvwatch.agent.model.members import EngineHere


def test_a_node_gives_only_addresses_that_mean_something_to_another(monkeypatch):
    own = ["127.0.1.1", "fe80::1", "192.0.2.7", "192.0.2.7", "2001:db8::7"]

    def resolve(host, port):
        found = own if host == socket.gethostname() else [host]
        return [(socket.AF_INET, 0, 0, "", (address, port)) for address in found]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    config = Config(fleet={"endpoints": ["http://127.0.0.1:1"]})

    assert locate.own_addresses(config) == ("192.0.2.7", "2001:db8::7")


@pytest.mark.parametrize(
    ("url", "urls"),
    [
        (None, ["http://[2001:db8::7]:30000", "http://pod:30000"]),
        ("https://localhost:1/a", ["https://[2001:db8::7]:1/a", "https://pod:1/a"]),
        ("http://named:1", ["http://named:1", "http://[2001:db8::7]:1", "http://pod:1"]),
    ],
)
def test_another_nodes_engine_is_never_looked_for_on_this_ones_loopback(url, urls):
    engine = EngineHere(name="pod:30000", model="m", role="decode", state="live", url=url)

    assert list(locate.Sought.on("pod", ("2001:db8::7",), engine).urls) == urls
