"""What a survey makes of the workers that a router lists."""

import httpx
import pytest

from kvwatch.engines import discovery
from kvwatch.engines.http import Client, OtherKey
from tests.unit.servers import ENGINES, ROUTER, Deployment


def survey(*urls, key=None):
    deployment, keys = Deployment(), {}

    def handle(request):
        keys[request.url.port] = request.headers.get("authorization")
        if request.url.path == "/workers":
            return httpx.Response(200, json={"workers": [{"url": url} for url in urls]})
        return deployment.handle(request)

    client = Client("engines", httpx.MockTransport(handle))
    return discovery.survey(client, ROUTER, [], router_key=key), keys


@pytest.mark.parametrize(
    ("listed", "shown"),
    [
        ("grpc://127.0.0.1:4@1", "grpc://127.0.0.1:4"),
        ("ipc:///run/engine", "ipc:///run/engine"),
        ("http://me:hunter2@127.0.0.1:4", "http://127.0.0.1:4"),
        ("me:hunter2@127.0.0.1:4", "127.0.0.1:4"),
        ("\x1b[2J", "\ufffd[2J"),
    ],
)
def test_a_worker_that_cannot_be_read_is_listed_beside_the_others(listed, shown):
    found, _ = survey(listed, *ENGINES.values())

    assert [engine.source for engine in found.engines] == list(ENGINES.values())
    assert list(found.unreadable) == [shown]


@pytest.mark.parametrize(("value", "sent"), [("admin", "admin"), (None, "engines")])
def test_the_routers_key_goes_to_the_router_alone(value, sent):
    _, keys = survey(*ENGINES.values(), key=OtherKey("a setting", value))

    assert keys == {1: f"Bearer {sent}", 2: "Bearer engines", 3: "Bearer engines"}


def test_too_many_workers_are_refused_unread():
    found, keys = survey(*[ENGINES["decode"]] * (discovery.MAX_WORKERS + 1))

    assert ("limit of 10000" in found.unreadable[ROUTER], list(keys)) == (True, [1])
