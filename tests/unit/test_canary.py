import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvwatch.canary import markers
from kvwatch.canary.markers import Marker
from kvwatch.canary.prompts import Sizer, Template
from kvwatch.canary.rounds import Canary, Verdict
from kvwatch.core.errors import InputError
from kvwatch.survey import live
from kvwatch.survey.client import base_url
from tests.unit.samples import MODEL
from tests.unit.servers import ENGINE_KEY, ENGINES, ROUTER, Deployment


def one_round(deployment, api_key=None, **options):
    client = deployment.client(api_key)
    survey = live.survey(client, ROUTER, [])
    return Canary(client, ROUTER, MODEL, survey.engines, **options).run(list(survey.unreadable))


def test_a_marker_is_one_of_more_than_2_to_the_48():
    words = len(set(markers.WORDS))

    assert words == len(markers.WORDS)
    assert (words - 4) ** markers.WORDS_PER_MARKER * 10**markers.DIGITS > 2**48
    assert len({Marker.fresh() for _ in range(1000)}) == 1000


def test_only_a_whole_marker_counts_however_it_is_spelled():
    marker = Marker("amber bell cedar lion stone 0042")

    assert marker.appears_in("It is: AMBER, bell-\ncedar  Lion_stone 00 42.")
    assert not marker.appears_in("amber bell cedar lion stone 0043")
    assert "amber" not in repr(marker)


@given(st.integers(30, 5000))
def test_prompts_land_on_the_wanted_side_of_a_length(tokens):
    sizer = Sizer(Template.plant(Marker.fresh()), lambda text: len(text.split()))

    assert tokens - 10 < len(sizer.at_most(tokens).split()) <= tokens
    assert tokens <= len(sizer.at_least(tokens).split()) < tokens + 10


def test_a_leak_is_found_and_the_result_holds_neither_marker_nor_answer():
    deployment = Deployment("leak")

    result = one_round(deployment)

    assert result.verdict is Verdict.LEAK
    assert [(p.side, p.limit) for p in result.probes] == [("over", 762)]
    assert "secret code" not in repr(result)


@pytest.mark.parametrize("too_long", ["refuse", "hang"])
def test_a_healthy_deployment_is_probed_on_both_sides_of_each_limit_and_is_clean(too_long):
    result = one_round(Deployment(too_long))

    assert result.verdict is Verdict.CLEAN
    assert result.planted_tokens >= 2048
    assert {(p.limit, p.prompt_tokens > p.limit) for p in result.probes} == {
        (limit, over) for limit in (762, 2042) for over in (False, True)
    }


def test_no_probe_holds_the_marker_that_it_looks_for():
    deployment = Deployment("nonsense")

    one_round(deployment)

    probes = [prompt for prompt in deployment.prompts if prompt.endswith("The secret code is")]
    assert len(probes) > 3
    assert not {word for prompt in probes for word in prompt.split()} & set(markers.WORDS)


def test_an_answer_that_no_prefill_node_could_have_computed_is_an_anomaly():
    assert one_round(Deployment("nonsense")).verdict is Verdict.ANOMALY


def test_an_anomaly_is_pursued_with_fresh_markers_until_one_comes_back():
    deployment = Deployment("nonsense")
    deployment.leak_after = 4

    result = one_round(deployment)

    assert result.verdict is Verdict.LEAK
    assert [p.verdict for p in result.probes] == [Verdict.ANOMALY] * 3 + [Verdict.LEAK]


def test_a_small_plant_says_how_little_it_covered():
    assert "planted in 20% of the pool" in one_round(Deployment(), plant_tokens=412).detail


@pytest.mark.parametrize("down", [ROUTER, *ENGINES.values()])
def test_a_part_that_cannot_be_reached_is_never_clean(down):
    deployment = Deployment()
    deployment.down.add(down)

    assert one_round(deployment).verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (httpx.Response(429), "limiting requests"),
        (httpx.Response(503), "HTTP 503"),
        (httpx.Response(200, text="<html>a secret"), "not answer with JSON"),
        (httpx.Response(200, json={"choices": [{"text": None}]}), "without a completion"),
        (httpx.Response(200, json=["a secret"]), "without a completion"),
    ],
)
def test_a_bad_answer_is_inconclusive_and_is_not_quoted(response, cause):
    deployment = Deployment()
    deployment.completion = response

    result = one_round(deployment)

    assert result.verdict is Verdict.INCONCLUSIVE
    assert cause in result.detail
    assert "a secret" not in result.detail


def test_a_wrong_key_is_named():
    deployment = Deployment()
    deployment.completion = httpx.Response(401)

    with pytest.raises(InputError, match="KVWATCH_API_KEY"):
        one_round(deployment, "wrong\n")
    assert deployment.keys == {"Bearer wrong"}


def test_a_survey_keeps_none_of_the_engines_secrets():
    survey = live.survey(Deployment().client(), ROUTER, [ENGINES["decode"]])

    assert sorted(engine.role for engine in survey.engines) == ["decode", "prefill"]
    assert ENGINE_KEY not in repr(survey)


@pytest.mark.parametrize(
    "typed", ["http://h:1", " http://h:1/ ", "http://h:1/v1", "HTTP://h:1/v1/"]
)
def test_an_address_is_read_as_people_type_it(typed):
    assert base_url(typed) == "http://h:1"


@pytest.mark.parametrize("typed", ["", "h:1", "ftp://h", "http://h:x", "http://h:70000", "http://"])
def test_a_bad_address_is_refused(typed):
    with pytest.raises(InputError):
        base_url(typed)


def test_credentials_in_an_address_are_refused_without_being_shown():
    with pytest.raises(InputError, match="must not hold credentials") as error:
        base_url("http://me:hunter2@h")
    assert "hunter2" not in str(error.value)
