"""Who may call what."""

import pytest

from tests.unit.agent.node import latched

TOKENS = {role: f"the token that may {role}" for role in ("read", "disable", "admin")}
DISABLE = ("/v1/models/m/disable", {"reason": "a test"})


@pytest.fixture
def named(monkeypatch):
    for role, token in TOKENS.items():
        monkeypatch.setenv(role, token)
    return [{"name": f"a-{role}", "role": role, "token": {"env": role}} for role in TOKENS]


def using(role):
    return {"Authorization": f"Bearer {TOKENS[role]}"}


def test_no_route_changes_anything_without_a_credential(agent, api):
    paths = agent.api().openapi()["paths"]
    changing = [path.format(model="m", key="k") for path, ways in paths.items() if "post" in ways]

    assert len(changing) >= 10
    assert {api.post(path, json={}).status_code for path in changing} == {401}


def test_each_role_does_only_its_part_and_is_recorded_by_name(start, connect, named):
    agent = start(credentials=named, listen="0.0.0.0:19710")
    api, back = connect(agent), {"reason": "mended", "force": True, "by": "Kim"}

    def statuses(method, path, body=None):
        callers = ({}, *map(using, TOKENS))
        return [api.request(method, path, json=body, headers=h).status_code for h in callers]

    assert statuses("POST", *DISABLE) == [401, 403, 200, 200]
    assert statuses("POST", "/v1/models/m/enable", back) == [401, 403, 403, 200]
    for path in ("/", "/v1/status", "/v1/findings", "/v1/report"):
        assert statuses("GET", path) == [401, 200, 403, 200]
    for path in ("/healthz", "/readyz/m", "/metrics", "/runbooks/leak"):
        assert statuses("GET", path) == [200] * 4
    assert agent.db.events(1, actions=["enable"])[0]["actor"] == "a-admin (Kim)"
    assert api.get("/", auth=("", TOKENS["read"])).status_code == 200
    assert api.post(DISABLE[0], json=DISABLE[1], auth=("", TOKENS["admin"])).status_code == 401


def test_a_page_in_a_browser_can_neither_drive_nor_read_the_api(api, bearer, folder):
    for headers in ({"Origin": "http://shop.example"}, {"Sec-Fetch-Site": "same-site"}):
        assert api.post(DISABLE[0], json=DISABLE[1], headers=bearer() | headers).status_code == 403
        assert api.get("/v1/findings", headers=headers).status_code == 403
    for headers in ({"Host": "rebound.example:19710"}, {"X-Forwarded-For": "192.0.2.1"}):
        assert api.get("/v1/findings", headers=headers).status_code == 401

    assert latched(folder) == set()
    assert api.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200


def test_guessing_is_limited_and_does_not_lock_out_a_disable(agent, api, bearer):
    with api:
        guesses = [api.post(DISABLE[0], json=DISABLE[1]) for _ in range(51)]

    assert [guess.status_code for guess in guesses[-2:]] == [401, 429]
    assert "5 a second" in guesses[-1].json()["detail"]
    assert api.post(DISABLE[0], json=DISABLE[1], headers=bearer()).status_code == 200
    agent.clocks.wall.now += 1
    assert api.post(DISABLE[0], json=DISABLE[1]).status_code == 401
