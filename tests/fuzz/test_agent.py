"""A whole agent, in memory: whatever it is given, it keeps the good findings and can be read."""

import contextlib
import dataclasses
import hmac
import json
import tempfile
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient
from hypothesis import strategies as st

from kvwatch.agent.config import credentials
from kvwatch.agent.config.schema import Config
from kvwatch.agent.model import problems
from kvwatch.agent.model.clocks import Clocks
from kvwatch.cli.main import main
from kvwatch.core import records
from kvwatch.core.control import Control
from kvwatch.core.folder import Folder
from kvwatch.core.messages import FormatError
from tests.fuzz import damage
from tests.fuzz.harness import cpu_limit, fuzz
from tests.fuzz.samples import CONTROL, FINDING, NOW, REPORTS, TIMETABLE
from tests.unit.agent.built import Agent
from tests.unit.agent.node import latched, spool
from tests.unit.samples import MODEL, Clock, finding
from tests.unit.servers import Deployment

SECRET = "a signing secret"
_AT, _TITLE = "2026-09-01T10:15:00Z", problems.problem("default", "leak", MODEL).summary
_WHO = {"agent": {"summary": "A responder"}}
_DATA = {"content": f"kvwatch disable {MODEL} it leaks", "incident": {"summary": _TITLE}}
_INCIDENT = {"title": _TITLE, "incident_key": "k", "alerts": [{"alert_key": "k"}]}
_PRESS = {"id": "2", "event": "incident.custom", "created_on": _AT, "incident": _INCIDENT}
NOTE = {"event": {"id": "1", "event_type": "incident.annotated", "occurred_at": _AT, "data": _DATA}}
BODIES = {
    "/v1/pagerduty/webhook": {"event": NOTE["event"] | _WHO},
    "/v1/pagerduty/action": {"messages": [_PRESS | {"log_entries": [_WHO]}]},
    "/v1/alertmanager/webhook": {
        "alerts": [
            {"status": "firing", "startsAt": _AT, "labels": {"alertname": "a", "model": MODEL}}
        ]
    },
    "/v1/models/m/disable": {"by": "me", "reason": "why"},
    "/v1/silences": {"reason": "why", "seconds": 60, "model": MODEL, "problem": "blind"},
}
FILES = {
    "control.json": records.encode(CONTROL),
    "spool/1.json": records.encode(FINDING),
    "spool/2.json": records.encode(dataclasses.replace(FINDING, id="e" * 32)),
    "engines/p.0.json": records.encode(REPORTS["prefill"]),
    "engines/d.0.json": records.encode(REPORTS["decode"]),
    "engines/decode%3A1.stopped": b'{"format": 1, "engine": "decode:1", "time": 0}',
    "agent/canary.json": json.dumps({"format": 1, "timetables": {MODEL: TIMETABLE}}).encode(),
}


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("SECRET", SECRET)


@contextlib.contextmanager
def running(files):
    with tempfile.TemporaryDirectory() as root:
        folder, deployment, clock = Folder(Path(root)), Deployment(), Clock(NOW)
        for name, content in files.items():
            (folder.root / name).parent.mkdir(exist_ok=True)
            (folder.root / name).write_bytes(content)
        config = Config(pagerduty={"webhook_secret": {"env": "SECRET"}})
        transport = httpx.MockTransport(deployment.handle)
        agent = Agent(
            config, folder, deployment.client(), transport=transport, clocks=Clocks(clock, clock)
        )
        token = credentials.token_path(folder, credentials.ADMIN).read_text().strip()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        with contextlib.closing(agent):
            yield agent, TestClient(agent.api(), "http://127.0.0.1:19710", headers=headers)


def assert_readable(api):
    for path in ("/", "/metrics", "/v1/status", "/v1/findings"):
        assert api.get(path).status_code == 200, path
    assert api.get("/v1/report").status_code in (200, 404)


def signature(body):
    return f"v1={hmac.new(SECRET.encode(), body, 'sha256').hexdigest()}"


@fuzz(cost=20, files=st.fixed_dictionaries({n: damage.json_bytes(c) for n, c in FILES.items()}))
def test_damaged_files_hold_up_no_leak_and_no_reader(files):
    try:
        Control.decode(files["control.json"])
    except FormatError:  # the agent then refuses to start, as the file may hold a latch
        del files["control.json"]
    with running(files) as (agent, api):
        good = finding(model="another model", time=NOW)
        spool(agent.folder, good)
        (waiting,) = agent.folder.spool.glob(f"*{good.id}.json")
        waiting.rename(waiting.with_name("3.json"))

        agent.monitor.step()
        agent.take_findings()
        agent.evaluator.step()

        assert "another model" in latched(agent.folder)
        assert not list(agent.folder.spool.glob("*.json"))
        assert_readable(api)


_requests = st.one_of(st.tuples(st.just(path), damage.json_bytes(b)) for path, b in BODIES.items())


@fuzz(cost=20, requests=st.lists(_requests, min_size=10, max_size=10))
def test_a_damaged_body_is_taken_or_refused_with_a_reason(requests):
    with running({"engines/d.0.json": FILES["engines/d.0.json"]}) as (agent, api):
        agent.monitor.step()
        for path, body in requests:
            headers = {"X-PagerDuty-Signature": signature(body)}

            response = api.post(path, content=body, headers=headers)

            if response.status_code != 200:
                assert path != "/v1/pagerduty/webhook", "a refusal would suspend the subscription"
                assert response.status_code in (400, 404, 422)
                assert response.json()["detail"]
        assert_readable(api)


@fuzz(cost=20, data=st.data())
def test_only_the_right_signature_or_token_disables(data):
    body = json.dumps(NOTE).encode()
    with running({}) as (agent, api):
        right = {
            "/v1/pagerduty/webhook": ("X-PagerDuty-Signature", signature(body)),
            "/v1/models/m/disable": ("Authorization", api.headers.pop("Authorization")),
        }
        for path, (header, value) in [*right.items()] * 5:
            # A character of the secret part itself is wrong, whatever else is.
            at = len(value) - data.draw(st.integers(2, 40))
            wrong = data.draw(damage.spliced(f"{value[:at]}~{value[at + 1 :]}".encode()))

            response = api.post(path, content=body, headers={header: wrong})

            assert response.status_code == 401 or value.split()[-1].encode() in wrong
            assert response.status_code != 401 or not agent.switch.control.latches


@fuzz(
    cost=20, notes=st.lists(damage.stretched(_DATA["content"], _TITLE, length=200_000), max_size=5)
)
def test_a_long_note_takes_linear_time(notes):
    with running({}) as (_, api):
        for note in notes:
            data = {"content": note.text, "incident": {"summary": note.text}}
            body = json.dumps({"event": NOTE["event"] | {"data": data}}).encode()
            headers = {"X-PagerDuty-Signature": signature(body)}

            with cpu_limit():
                response = api.post("/v1/pagerduty/webhook", content=body, headers=headers)

            assert response.status_code in (200, 413)


@pytest.fixture(scope="module")
def answers():
    """Each command's arguments, and what a real agent answers to it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECRET", SECRET)
        with running(FILES) as (agent, api):
            agent.monitor.step()
            agent.take_findings()
            disabled = api.post("/v1/models/m/disable", json={"reason": "why"})
            found = {(name,): api.get(f"/v1/{name}") for name in ("status", "findings", "report")}
            found["disable", "m", "--reason", "why"] = disabled
    return {command: damage.json_bytes(answer.content) for command, answer in found.items()}


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setenv("KVWATCH_TOKEN", "a token")

    def command(arguments, body):
        transport = httpx.MockTransport(lambda _: httpx.Response(200, content=body))
        monkeypatch.setattr(httpx, "HTTPTransport", lambda **_: transport)
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return command


@fuzz(cost=10, data=st.data())
def test_a_command_shows_an_answer_or_says_that_it_is_no_agents(answers, command, data):
    arguments = data.draw(st.sampled_from(list(answers)))

    status, out, err = command(arguments, data.draw(answers[arguments]))

    assert (status == 0 and out) or (status == 1 and "as a kvwatch agent" in err)
    assert "\x1b" not in out + err


def test_another_services_json_is_not_taken_for_an_agents(command):
    status, _, err = command(["status"], b'{"status": "ok"}')

    assert status == 1
    assert "did not answer as a kvwatch agent" in err
