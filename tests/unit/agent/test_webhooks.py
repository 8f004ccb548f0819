import datetime
import hmac
import json

import pytest

from kvwatch.agent.config import credentials
from kvwatch.agent.model import problems
from tests.unit.agent.node import PAGERDUTY_SECRET, force, latched, rank
from tests.unit.samples import MODEL

LONG_AGO = "2020-01-01T00:00:00.123456789Z"
TITLE = problems.problem("default", "blind", MODEL).summary


def moment(timestamp):
    return datetime.datetime.fromtimestamp(timestamp, datetime.timezone.utc).isoformat()


@pytest.fixture
def hook(agent, bearer):
    return bearer(credentials.WEBHOOK)


def alert(api, headers, status="firing", at=LONG_AGO, **labels):
    labels = {"alertname": "KvwatchLeak", "model": MODEL} | labels
    body = {"alerts": [{"status": status, "labels": labels, "startsAt": at}]}
    return api.post("/v1/alertmanager/webhook", json=body, headers=headers)


def note(
    api, content=f"kvwatch disable {MODEL} it leaks", secret=PAGERDUTY_SECRET, title="", **more
):
    event = {
        "id": "01",
        "event_type": "incident.annotated",
        "occurred_at": LONG_AGO,
        "agent": {"summary": "A responder"},
        "data": {"content": content, "incident": {"summary": title}},
    }
    body = json.dumps({"event": event | more}).encode()
    signature = f"v1=stale, v1={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"
    return api.post(
        "/v1/pagerduty/webhook", content=body, headers={"X-PagerDuty-Signature": signature}
    )


def press(api, headers, incident, event="incident.custom", **query):
    message = {"id": "02", "event": event, "created_on": LONG_AGO, "incident": incident}
    message["log_entries"] = [{"agent": {"summary": "A responder"}}]
    return api.post(
        "/v1/pagerduty/action", json={"messages": [message]}, headers=headers, params=query
    )


def test_a_firing_alert_disables_its_model_and_only_a_later_one_undoes_an_enable(
    api, agent, hook, folder
):
    assert alert(api, hook).json()["disabled"] == [MODEL]
    alert(api, hook, "resolved")
    assert latched(folder) == {MODEL}

    force(agent)

    assert (
        alert(api, hook).json()["disabled"]
        == alert(api, hook, at=moment(agent.clocks.wall() - 1)).json()["disabled"]
        == []
    )
    assert latched(folder) == set()
    assert alert(api, hook, at=moment(agent.clocks.wall() + 1)).json()["disabled"] == [MODEL]


def test_a_repeat_is_no_new_disable_even_if_its_clock_runs_ahead(api, agent, folder):
    rank(folder)
    agent.monitor.step()
    ahead = moment(agent.clocks.wall() + 3600)
    note(api, occurred_at=ahead)
    before = agent.switch.state

    assert note(api, occurred_at=ahead).json()["disabled"] == []
    assert agent.switch.state == before
    force(agent)
    assert note(api, occurred_at=ahead).json()["disabled"] == []
    assert latched(folder) == set()


def test_an_alert_needs_a_token_a_model_and_this_deployment(api, hook, folder):
    assert alert(api, {}).status_code == 401
    assert alert(api, hook, model="").json()["disabled"] == []
    assert alert(api, hook, deployment="staging").json()["disabled"] == []
    assert latched(folder) == set()


@pytest.mark.parametrize(
    ("content", "title", "reason"),
    [
        (f"kvwatch disable {MODEL} it leaks", "", "it leaks"),
        (" `Kvwatch  disable`\n", TITLE, "a note on the incident"),
        ("kvwatch disable: it\nleaks", f"[#7] {TITLE}", "it leaks"),
    ],
)
def test_a_signed_note_disables_the_model_and_names_the_responder(
    api, agent, folder, content, title, reason
):
    rank(folder)
    agent.monitor.step()

    assert note(api, content, title=title).json()["disabled"] == [MODEL]

    latch = agent.switch.control.latches[MODEL]
    assert (latch.by, latch.reason) == ("PagerDuty (A responder)", reason)


def test_a_forged_note_is_refused_and_so_is_any_while_no_secret_is_set(api, start, connect, folder):
    assert note(api, secret="a guess").status_code == 401
    assert note(connect(start(pagerduty={})), secret="").status_code == 401
    assert latched(folder) == set()


def test_other_authentic_events_get_a_200_and_change_nothing(api, agent, folder):
    rank(folder)
    agent.monitor.step()
    for changes in (
        {"content": f"should we kvwatch disable {MODEL}?"},
        {"content": f"kvwatch enable {MODEL}"},
        {"content": "kvwatch disable"},
        {"title": problems.problem("staging", "leak", MODEL).summary},
        {"title": problems.problem("default", "drill", MODEL, part="0" * 12).summary},
        {"event_type": "incident.resolved"},
        {"event_type": "pagey.ping", "agent": None, "data": None},
        {"occurred_at": "yesterday"},
    ):
        response = note(api, **changes)
        assert (response.status_code, response.json()["disabled"]) == (200, []), changes
    assert latched(folder) == set()


def test_the_button_disables_the_model_of_its_incident(api, agent, hook, folder):
    rank(folder)
    agent.monitor.step()
    renamed = {
        "title": "Renamed",
        "alerts": [{"alert_key": problems.problem("default", "leak", MODEL).key}],
    }

    assert press(api, {}, renamed).status_code == 401
    assert press(api, hook, renamed, "incident.resolve").json()["disabled"] == []
    assert press(api, hook, {"title": "Slow answers"}).json()["disabled"] == []
    assert latched(folder) == set()

    assert press(api, hook, renamed).json()["disabled"] == [MODEL]
    assert agent.switch.control.latches[MODEL].by == "webhook (A responder)"
    assert press(api, hook, {"title": "Slow answers"}, model="other").json()["disabled"] == [
        "other"
    ]


def test_a_note_that_was_written_while_an_enable_ran_its_checks_wins(api, agent, folder):
    def slowly(question):
        agent.clocks.wall.now += 60
        return agent.answerers["latch"](question)

    agent.switch.disable(MODEL, "me", "a test")
    agent.reader.enable.answer = slowly
    force(agent)

    assert note(api, occurred_at=moment(agent.clocks.wall() - 30)).json()["disabled"] == [MODEL]
