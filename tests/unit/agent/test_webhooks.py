import hmac
import json

import pytest
from fastapi.testclient import TestClient

from kvwatch.agent import credentials
from kvwatch.agent.api import create_app
from tests.unit.agent.node import PAGERDUTY_SECRET, latched
from tests.unit.samples import MODEL

LONG_AGO = "2020-01-01T00:00:00.123456789Z"


def alert(api, headers, status="firing", labels=None):
    labels = labels or {"alertname": "KvwatchLeak", "model": MODEL}
    body = {"alerts": [{"status": status, "labels": labels, "startsAt": LONG_AGO}]}
    return api.post("/v1/alertmanager/webhook", json=body, headers=headers)


def note(api, content=f"kvwatch disable {MODEL} it leaks", secret=PAGERDUTY_SECRET, **changes):
    event = {
        "event_type": "incident.annotated",
        "occurred_at": LONG_AGO,
        "agent": {"summary": "A responder"},
        "data": {"content": content},
    }
    body = json.dumps({"event": event | changes}).encode()
    signature = f"v1=stale, v1={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"
    return api.post(
        "/v1/pagerduty/webhook", content=body, headers={"X-PagerDuty-Signature": signature}
    )


def test_a_firing_alert_disables_its_model_and_its_repeat_undoes_no_enable(
    api, agent, bearer, folder
):
    assert alert(api, bearer(credentials.WEBHOOK)).json() == {"disabled": [MODEL]}
    alert(api, bearer(credentials.WEBHOOK), "resolved")
    assert latched(folder) == {MODEL}

    agent.enable(MODEL, "me", "mended", forced=False)

    assert alert(api, bearer(credentials.WEBHOOK)).json() == {"disabled": []}
    assert latched(folder) == set()


def test_an_alert_without_a_token_or_a_model_disables_nothing(api, bearer, folder):
    assert alert(api, {}).status_code == 401
    assert alert(api, bearer(credentials.WEBHOOK), labels={"job": "x"}).json() == {"disabled": []}
    assert latched(folder) == set()


def test_a_signed_note_disables_the_model_and_names_the_responder(api, agent):
    assert note(api).json() == {"disabled": [MODEL]}

    latch = agent.switch.control.latches[MODEL]
    assert (latch.by, latch.reason) == ("pagerduty: A responder", "it leaks")


def test_a_forged_note_is_refused_and_so_is_any_while_no_secret_is_set(api, agent, folder):
    assert note(api, secret="a guess").status_code == 401
    assert note(TestClient(create_app(agent, "")), secret="").status_code == 401
    assert latched(folder) == set()


@pytest.mark.parametrize(
    "changes",
    [
        {"content": f"should we kvwatch disable {MODEL}?"},
        {"content": f"kvwatch enable {MODEL}"},
        {"event_type": "incident.resolved"},
        {"event_type": "pagey.ping", "agent": None, "data": None},
    ],
)
def test_other_authentic_events_get_a_200_and_change_nothing(api, folder, changes):
    assert note(api, **changes).json() == {"disabled": []}
    assert latched(folder) == set()
