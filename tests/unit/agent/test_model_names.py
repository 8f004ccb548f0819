"""A name that is nearly a known model's is refused, however it comes in."""

import pytest

from kvwatch.agent.actions.load_balancer import ReadinessChecks
from kvwatch.agent.model import model_names
from tests.unit.agent.node import latched, rank

GLM, LLAMA = "Org/GLM-5.3", "meta-llama/Llama-3.1-8B-Instruct"


@pytest.fixture
def agent(start, folder):
    agent = start()
    rank(folder, model=GLM)
    agent.monitor.step()
    return agent


@pytest.fixture
def post(api, bearer):
    return lambda path, **body: api.post(f"/v1/{path}", json=body, headers=bearer())


@pytest.mark.parametrize(
    "name",
    [
        *("org/glm-5.3", "GLM-5.3", "glm_5_3", "Org/GLM-5.3 ", "Org/GLM-5.3/", "'Org/GLM-5.3'"),
        *("Org/GLM\N{EN DASH}5.3", "Org/GLM", "glm", "Org/GML-5.3", "Org/GLM-5.2", "Ogr/GLM-5.3"),
        *("other/GLM-5.3", "/models/Org/GLM-5.3", "Org/GLM-5.3-FP8", "Org/GLM-5.3:latest"),
    ],
)
def test_a_slip_is_near_its_model(name):
    assert model_names.near(name, {GLM, LLAMA}) == [GLM]


@pytest.mark.parametrize("name", [GLM, "now", "Org/Qwen3", "meta-llama/Guard", "..", "5", "é"])
def test_the_name_itself_and_other_names_are_near_nothing(name):
    assert model_names.near(name, {GLM, LLAMA}) == []


def test_a_near_match_is_refused_by_name_unless_forced_and_does_not_become_known(post, folder):
    refused = post("models/org/glm-5.3/disable", reason="it leaks")
    assert (refused.status_code, latched(folder)) == (409, set())
    assert f"did you mean {GLM}?" in refused.json()["detail"]

    forced = post("models/org/glm-5.3/disable", reason="it leaks", force=True)
    assert "nothing known serves org/glm-5.3" in forced.json()["warnings"][0]
    assert latched(folder) == {"org/glm-5.3"}

    assert post("models/org/glm-5.3/disable", reason="it leaks").status_code == 409
    assert post("silences", model="org/glm-5.3", reason="r", seconds=9).status_code == 409
    assert post("drill", model="org/glm-5.3").status_code == 409
    assert post("models/org/glm-5.3/enable", reason="a slip", force=True).status_code == 200


def test_any_other_name_is_latched_and_the_answer_says_that_nothing_serves_it(post, folder):
    assert post(f"models/{GLM}/disable", reason="it leaks").json()["warnings"] == []
    for name in ("next-model-1", "next-model-2"):
        (warning,) = post(f"models/{name}/disable", reason="not yet").json()["warnings"]
        assert f"nothing known serves {name}" in warning
    assert latched(folder) == {GLM, "next-model-1", "next-model-2"}


def test_an_enable_a_silence_and_a_drill_name_the_model_that_was_meant(post):
    for refused in (
        post("models/glm/enable", reason="mended"),
        post("silences", model="glm", reason="new racks", seconds=60),
        post("drill", model="glm"),
    ):
        assert (refused.status_code, GLM in refused.json()["detail"]) == (404, True)


def test_the_unknown_names_that_readyz_was_asked_for_are_few_and_recent():
    now = 0
    checks = ReadinessChecks(lambda: now)
    for name in (*(f"stray {number}" for number in range(5000)), GLM, "glm"):
        checks.note(name, is_ready=True)

    unknown = checks.unknown({GLM})
    assert (len(unknown), unknown[0]) == (10, {"name": "glm", "near": [GLM]})
    now = 601
    assert checks.unknown({GLM}) == []


def test_a_readyz_check_of_an_unknown_name_shows_in_the_status(api):
    for name in (GLM, "glm"):
        assert api.get(f"/readyz/{name}").status_code == 200

    assert api.get("/v1/status").json()["unknown_readyz"] == [{"name": "glm", "near": [GLM]}]
