"""How the shipped dashboards colour a value that is not there."""

import json
from pathlib import Path

import pytest

BOARDS = json.loads((Path(__file__).parents[2] / "kvwatch/grafana/dashboards.json").read_text())
COLOURED = [p for board in BOARDS for p in board["panels"] if p["type"] in ("stat", "table")]


def scales(panel):
    config = panel["fieldConfig"]
    overridden = (p for override in config["overrides"] for p in override["properties"])
    found = [p["value"] for p in overridden if p["id"] == "thresholds"]
    return found or [config["defaults"]["thresholds"]]


@pytest.mark.parametrize("panel", COLOURED, ids=lambda panel: panel["title"])
def test_a_missing_value_is_grey_and_says_so_and_zero_is_not(panel):
    (mapping,) = panel["fieldConfig"]["defaults"]["mappings"]

    assert mapping["options"] == {
        "match": "null+nan",
        "result": {"text": "no data", "color": "gray"},
    }
    for scale in scales(panel):
        base, first, *_ = scale["steps"]
        assert (base["value"], base["color"], first["value"] < 0) == (None, "gray", True)
