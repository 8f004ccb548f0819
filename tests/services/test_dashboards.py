"""The fleet dashboard's queries, on real Prometheus, against an agent's own view."""

import json

from kvwatch.core import records
from kvwatch.core.control import Mode
from kvwatch.core.reports import Shutdown
from tests.services import monitoring
from tests.services.monitoring import ROOT, Prometheus
from tests.services.nodes import Node, eventually
from tests.unit.agent.test_conditions import SPECULATING, hooked

CONDITIONS = ("leaking", "partly_disabled", "partly_watched", "not_serving", "unproven", "serving")


def test_the_tiles_and_the_timeline_show_each_models_condition(tmp_path, stack):
    node = stack.enter_context(Node(tmp_path, "node"))
    prometheus = stack.enter_context(Prometheus(tmp_path / "prometheus", [node])).wait_until_up()
    queries = {title.removeprefix("kvwatch / Fleet / "): q for title, q in monitoring.queries()}
    panels = json.loads((ROOT / "dashboards/fleet.json").read_text())["panels"]
    (timeline,) = (panel for panel in panels if panel["title"] == "State of each model")
    legend = timeline["fieldConfig"]["defaults"]["mappings"][0]["options"]
    settings = {
        "leaking": {"mode": Mode.OBSERVE},
        "partly_watched": {"coverage": SPECULATING},
        "unproven": {"requests": 0},
    }
    # Each model is named for the condition that it is brought into.
    ranks = {
        name: hooked(node.folder, model=name, engine=f"{name}:1", **settings.get(name, {}))
        for name in CONDITIONS
    }
    eventually(lambda: node.model("leaking"), "the reports")
    node.find("leaking", mode=Mode.OBSERVE)
    node.disable("partly_disabled").raise_for_status()
    word = Shutdown("not_serving:1", ranks["not_serving"].snapshot().started + 1)
    node.folder.shutdown(word.engine).write_bytes(records.encode(word))

    def is_drawn():
        for reporter in ranks.values():
            reporter.flush()
        found = prometheus.now(queries["State of each model"])
        drawn = {labels["model"]: legend[f"{value:.0f}"]["text"] for labels, value in found}
        return drawn == {name: name.replace("_", " ") for name in CONDITIONS}

    eventually(is_drawn, "every condition in the timeline")
    for tile in ("Leaking", "Disabled", "Still serving", "Unwatched", "Not serving"):
        assert prometheus.now(queries[tile]) == [({}, 1)], tile
    worst = prometheus.now(f"({queries['What becomes of each fault']}) == 3")
    assert {(labels["model"], labels["fault"]) for labels, _ in worst} == {
        ("partly_watched", fault)
        for fault in ("foreign_page", "wrong_prefix", "late_write", "wrong_input")
    }
    assert monitoring.lint_metrics(node.get("/metrics").text) == ("", 0)
