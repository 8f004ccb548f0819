import ssl

import pytest

from kvwatch.core.messages import InputError
from kvwatch.engines import discovery
from kvwatch.engines.http import Client, base_url
from tests.unit.servers import ENGINE_KEY, ENGINES, ROUTER, Deployment


def test_a_survey_keeps_none_of_the_engines_secrets():
    survey = discovery.survey(Deployment().client(), ROUTER, [ENGINES["decode"]])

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


def test_the_authorities_are_loaded_once_however_many_rounds_there_are(monkeypatch):
    loads = []
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: loads.append(1))
    client = Client(None)

    for _ in range(3):
        client.asynchronous()

    assert len(loads) == 1
