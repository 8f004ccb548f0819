"""`kvwatch grafana push` and the agent's annotations, through grafana-client against a stand-in."""

import base64
import contextlib
import json
import os
import re

import pytest

from kvwatch.agent.config.schema import Config
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.status.grafana import Annotator
from kvwatch.core.folder import Folder
from kvwatch.engines.http import Client
from tests.services import monitoring
from tests.services.grafana import TOKEN, Grafana
from tests.unit.agent.built import Agent


@pytest.fixture
def grafana(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Grafana() as server:
        monkeypatch.setenv("GRAFANA_URL", server.url)
        monkeypatch.setenv("GRAFANA_TOKEN", TOKEN)
        yield server


def test_pushing_twice_leaves_one_folder_and_the_three_dashboards(grafana, kvwatch):
    first, second = kvwatch("grafana", "push"), kvwatch("grafana", "push", "--json")

    assert (first[0], second[0], grafana.folders) == (
        0,
        0,
        [{"uid": "kvwatch", "title": "kvwatch"}],
    )
    pushed = [grafana.dashboards[uid]["dashboard"] for uid in sorted(grafana.dashboards)]
    assert (len(pushed), pushed) == (3, monitoring.dashboards())
    assert json.loads(second[1])["dashboards"][0]["url"] == f"{grafana.url}/d/kvwatch-fleet/slug"

    assert kvwatch("grafana", "push", "--folder", "Elsewhere")[0] == 0
    assert {body["folderUid"] for body in grafana.dashboards.values()} == {
        grafana.folders[1]["uid"]
    }


def test_a_password_in_the_address_works_and_is_never_printed(grafana, kvwatch, monkeypatch):
    monkeypatch.delenv("GRAFANA_TOKEN")
    url = grafana.url.replace("//", "//admin:p%40ss@")
    refused = kvwatch("grafana", "push", "--url", url)
    grafana.authorizations = {f"Basic {base64.b64encode(b'admin:p@ss').decode()}"}
    accepted = kvwatch("grafana", "push", "--url", f"{url}/")

    assert (refused[0], accepted[0]) == (1, 0)
    assert "answered 401: it needs a service account's token" in refused[2]
    assert "admin" not in str((refused, accepted))


@pytest.mark.parametrize(
    ("arguments", "mishap", "status", "cause"),
    [
        (["--url", ""], None, 2, "name the Grafana server"),
        (["--url", "grafana:3000"], None, 2, "must be like https://"),
        (["--folder", " "], None, 2, "must not be blank"),
        ([], (200, "<html>Sign in</html>"), 1, "does not answer as Grafana does"),
        ([], (400, {"message": "Cannot save provisioned dashboard"}), 1, "400: Cannot save"),
        ([], (502, "<html>Bad gateway</html>"), 1, "answered 502"),
    ],
)
def test_a_push_that_fails_names_the_cause(grafana, kvwatch, arguments, mishap, status, cause):
    grafana.mishap = mishap

    code, _, error = kvwatch("grafana", "push", *arguments)

    assert (code, cause in error, error.count("\n")) == (status, True, 1), error


def test_each_change_is_annotated_once_through_an_outage_and_a_restart(grafana):
    config = Config(node="here", grafana={"url": grafana.url, "token": {"env": "GRAFANA_TOKEN"}})

    def start():
        return contextlib.closing(Agent(config, Folder.from_environment(), Client(None)))

    with start() as agent:
        annotator = Annotator(agent.db, "here", agent.config)
        agent.switch.disable("m", "alice", "<script>why</script>")
        grafana.mishap = (503, {})
        annotator.step()
        assert "answered 503" in annotator.problem
        grafana.mishap = None
        annotator.step()
        agent.reader.enable.enable("m", "bob", "mended", forced=True)
        # Another node's, which that node annotates.
        agent.switch.disable("other", "carol", "first")
        (trip,) = agent.switch.state.model("other").trips.values()
        theirs = trip.model_copy(update={"node": "there"})
        agent.switch.merge(ModelState(name="theirs", trips={"origin": theirs}))
    with start() as agent:
        annotator = Annotator(agent.db, "here", agent.config)
        annotator.step()

    assert [(note["tags"], note["text"]) for note in grafana.annotations] == [
        (
            ["kvwatch", "disable"],
            "disable: m in default, by alice on here: &lt;script&gt;why&lt;/script&gt;",
        ),
        (["kvwatch", "enable"], "enable (forced): m in default, by bob on here: mended"),
        (["kvwatch", "disable"], "disable: other in default, by carol on here: first"),
    ]


@pytest.mark.parametrize("board", monitoring.dashboards(), ids=lambda board: board["uid"])
def test_a_dashboard_keeps_the_usual_lint_rules(board):
    panels = [panel for panel in board["panels"] if panel["type"] != "row"]
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]

    assert [v["name"] for v in board["templating"]["list"]][:3] == ["datasource", "job", "instance"]
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
    assert len(set(cells)) == len(cells) and max(x for x, _ in cells) == 23
    for panel in panels:
        assert panel["title"] and panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        for target in panel["targets"]:
            assert target["datasource"]["uid"] == panel["datasource"]["uid"] == "${datasource}"
            selectors = re.findall(
                r"(?:kvwatch_\w+|process_\w+|\bup)\b(\{[^}]*\})?", target["expr"]
            )
            assert selectors, target["expr"]
            assert all('job=~"$job", instance=~"$instance"' in found for found in selectors)
