"""What a note, the button or an alert does, and what its sender is told."""

from types import SimpleNamespace

import pytest

from kvwatch.agent import loops
from kvwatch.agent.alerting.pagerduty import DeliveryError
from kvwatch.agent.alerting.replies import OPEN_S, URGENT_OPEN_S
from kvwatch.agent.config import credentials
from kvwatch.agent.model import problems
from kvwatch.agent.model.node import blind_finding
from tests.unit.agent.node import disk_error, force, latched, rank, tick
from tests.unit.agent.test_webhooks import alert, moment, note, press

GLM, OTHER = "Org/GLM", "meta/Llama-3"
OWN = problems.problem("default", "blind", GLM).summary
ALERTMANAGERS = f"KV cache crossed between requests on {GLM} in default"


@pytest.fixture
def agent(start, folder):
    agent = start()
    rank(folder, model=GLM)
    rank(folder, model=OTHER, engine="another:1")
    agent.monitor.step()
    return agent


@pytest.fixture
def hook(agent, bearer):
    return bearer(credentials.WEBHOOK)


def replies(agent, pages, seconds=0):
    """The severity and title of each that is open in PagerDuty."""
    tick(agent, seconds)
    payloads = (page["payload"] for page in pages.open.values())
    kinds = (problems.REPLY, problems.DISABLE_FAILED)
    return [(p["severity"], p["summary"]) for p in payloads if p["class"] in kinds]


@pytest.mark.parametrize("title", [OWN, ALERTMANAGERS, "glm shows other people's text"])
@pytest.mark.parametrize("text", ["kvwatch disable now", "KVWATCH DISABLE ORG/GLM", None])
def test_the_incidents_model_is_disabled_whoever_opened_it(
    api, agent, hook, folder, pages, title, text
):
    answer = note(api, text, title=title) if text else press(api, hook, {"title": title})

    assert (answer.json()["disabled"], latched(folder)) == ([GLM], {GLM})
    ((severity, said),) = replies(agent, pages)
    assert (severity, f"{GLM} is latched off" in said) == ("info", True)


def test_a_word_that_was_once_latched_by_mistake_is_still_no_model(api, agent, folder):
    agent.switch.disable("now", "me", "a slip")
    force(agent, "now")

    note(api, "kvwatch disable now", title=OWN)

    assert latched(folder) == {GLM}


def test_a_finding_about_no_model_does_not_make_unknown_a_models_name(api, agent, folder):
    agent.intake.report(blind_finding("frozen", "the agent was frozen"))

    note(api, "kvwatch disable unknown cause", title="Unknown errors on GLM")

    assert latched(folder) == {GLM}


@pytest.mark.parametrize(
    ("text", "title", "severity", "said"),
    [
        ("kvwatch disable now", "Slow answers", "critical", f"knows {GLM} and {OTHER}"),
        ("kvwatch disable", "GLM or Llama-3 leaks", "critical", f"about {GLM} or {OTHER}"),
        ("kvwatch disable llama-3", OWN, "critical", f"Did you mean {OTHER}?"),
        ("kvwatch disbale", OWN, "critical", f"says only: kvwatch disable {GLM}"),
        ("do not run kvwatch disable", OWN, "info", "does not plainly order"),
        ("should we kvwatch disable?", OWN, "info", "does not plainly order"),
        ("kvwatch disable", ALERTMANAGERS.replace("default", "staging"), "info", "is another's"),
    ],
)
def test_a_note_that_changes_nothing_gets_a_200_and_a_reply_that_says_why(
    api, agent, folder, pages, text, title, severity, said
):
    answer = note(api, text, title=title)

    assert (answer.status_code, latched(folder)) == (200, set())
    (reply,) = replies(agent, pages)
    assert (reply[0], said in reply[1]) == (severity, True)


def test_an_ordinary_note_and_a_drills_get_no_reply(api, agent, pages):
    note(api, "Looking into it", title=OWN)
    note(api, title=problems.problem("default", "drill", GLM, part="0" * 12).summary, id="2")

    assert replies(agent, pages) == []


def test_a_reply_says_if_the_model_was_out_already_or_has_been_enabled_since(api, agent, pages):
    agent.switch.disable(GLM, "me", "a test")
    note(api, "kvwatch disable", title=OWN)
    force(agent, GLM)
    note(api, "kvwatch disable", title=OWN, id="02", occurred_at=moment(agent.clocks.wall() - 1))

    (_, first), (severity, second) = replies(agent, pages)
    assert "was already disabled" in first
    assert (severity, "older than its last enable" in second) == ("critical", True)


def test_a_failing_disk_gets_a_200_and_an_urgent_reply(api, agent, pages, monkeypatch):
    monkeypatch.setattr(agent.switch.file, "write", disk_error)
    monkeypatch.setattr(agent.db, "save_record", disk_error)

    answer = note(api, "kvwatch disable", title=OWN)
    agent.sender.step(leaks=False)

    assert (answer.status_code, agent.switch.is_disabled(GLM)) == (200, True)
    assert pages.classes() == ["disable_failed"]
    assert "MAY STILL SERVE" in pages.titles()[0]


@pytest.mark.parametrize(("gap_s", "is_urgent"), [(1, False), (60, True)])
def test_a_latch_that_etcd_lacks_is_urgent_unless_the_gap_is_short(
    api, agent, pages, monkeypatch, gap_s, is_urgent
):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(loops, "time", clock)
    monkeypatch.setattr(type(agent.fleet), "problem", "connecting")
    monkeypatch.setattr(agent.fleet, "has_published", lambda _: sum(pauses) >= gap_s)

    note(api, "kvwatch disable", title=OWN)

    ((severity, said),) = replies(agent, pages)
    assert (severity == "critical", "other nodes MAY STILL SERVE" in said) == (is_urgent,) * 2
    assert sum(pauses) < 4


def test_a_reply_outlives_a_restart_ends_itself_and_is_not_sent_for_a_redelivery(
    api, agent, start, connect, pages
):
    pages.error = DeliveryError("PagerDuty answered 503", 503)
    note(api, "kvwatch disable", title="Slow answers")
    tick(agent)
    pages.error, agent = None, start()

    assert len(replies(agent, pages)) == len(replies(agent, pages, URGENT_OPEN_S - 1)) == 1
    assert replies(agent, pages, 2) == replies(agent, pages, 60) == []
    agent = start()
    note(connect(agent), "kvwatch disable", title="Slow answers")
    assert replies(agent, pages) == []


def test_a_second_try_on_the_reply_works_and_resolves_it(api, agent, folder, pages):
    note(api, "kvwatch disbale", title=OWN)
    ((_, title),) = replies(agent, pages)

    note(api, "kvwatch disable", title=title, id="02")

    assert latched(folder) == {GLM}
    assert [severity for severity, _ in replies(agent, pages)] == ["info"]
    assert replies(agent, pages, OPEN_S) == []


def test_a_refusal_that_could_not_be_sent_is_dropped_once_it_is_untrue(api, agent, pages):
    pages.error = DeliveryError("PagerDuty answered 503", 503)
    note(api, "kvwatch disbale", title=OWN)
    tick(agent)
    agent.switch.disable(GLM, "me", "from a terminal")
    pages.error = None

    tick(agent, 5)

    assert [
        key for action, key in pages.events if (action, "failed" in key) == ("trigger", True)
    ] == []


def test_a_resolved_reply_is_not_sent_again_for_a_slower_nodes_sake(api, agent, pages):
    note(api, "should we kvwatch disable?", title=OWN)
    tick(agent)
    assert replies(agent, pages, OPEN_S) == []

    agent.sender.outbox.is_open_elsewhere = lambda _: True

    assert replies(agent, pages) == []


def test_the_button_and_an_alert_refuse_a_near_match_by_name(api, agent, hook, folder, pages):
    answers = [press(api, hook, {}, model="org/gml"), alert(api, hook, model="glm")]
    alert(api, hook, model="glm")

    assert [answer.json()["outcomes"][0]["result"] for answer in answers] == ["near_match"] * 2
    assert [f"Did you mean {GLM}?" in said for _, said in replies(agent, pages)] == [True] * 2
    assert latched(folder) == set()


def test_an_alert_for_another_nodes_model_is_latched_and_pages_nobody(api, agent, hook, pages):
    (outcome,) = alert(api, hook, model="meta/Llama-4").json()["outcomes"]

    assert "latched, but nothing known serves it" in outcome["detail"]
    assert replies(agent, pages) == []


def test_an_authentic_press_gets_a_200_whatever_it_holds(api, hook, folder):
    for body in (b"", b"[]", b'{"messages": 1}', b'{"messages": [{"event": "incident.custom"}]}'):
        assert api.post("/v1/pagerduty/action", content=body, headers=hook).status_code == 200
    for model in ("", "\x1b", "x" * 501):
        assert press(api, hook, {"title": "Slow answers"}, model=model).status_code == 200
    assert latched(folder) == set()


def test_with_no_routing_key_a_failed_request_shows_in_the_metrics(agent, start, connect):
    agent = start(pagerduty={"webhook_secret": {"env": "SIGNING_SECRET"}})
    api = connect(agent)
    tick(agent)

    note(api, "kvwatch disbale", title=ALERTMANAGERS)
    tick(agent)

    assert f'pages_open{{class="disable_failed",model="{GLM}"}} 1' in api.get("/metrics").text
