"""Blank settings, and settings that are too large."""

import re

import pytest
import yaml

from kvwatch.agent.config import sources
from kvwatch.agent.config.schema import Config, load, mode_from_environment
from kvwatch.core.messages import InputError

FLEET = "fleet:\n  endpoints: [http://127.0.0.1:1]\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **flags):
        (tmp_path / "kvwatch.yaml").write_text(text)
        return load(tmp_path / "kvwatch.yaml", flags)

    return read


@pytest.mark.parametrize("blank", ["", " # to do", " ' '"])
@pytest.mark.parametrize(
    "start",
    [
        *("deployment", "mode", "node", "listen", "url", "router", "api_key", "tls", "fleet"),
        *("pagerduty", "pagerduty:\n  routing_key", "pagerduty:\n  url", "switch:\n  routers"),
        *("switch:\n  load_balancer", f"{FLEET}  prefix", f"{FLEET}  refuse_until_known"),
    ],
)
def test_a_blank_whose_default_may_be_unsafe_is_an_error(read, start, blank):
    line, name = start.count("\n") + 1, start.split()[-1]

    with pytest.raises(InputError, match=rf"line {line}: [\w.]*{name}: it is blank"):
        read(f"{start}:{blank}\n")


def test_a_blank_number_list_or_section_and_a_written_null_keep_their_defaults(read):
    assert read("engines:\nactions:\nswitch:\ncanary:\n  interval_s:\nfleet: null\n") == Config()
    with pytest.raises(InputError, match="deployment: it is blank"):
        read("deployment: null")


@pytest.mark.parametrize(
    "name",
    ["_DEPLOYMENT", "_FLEET__PREFIX", "_PAGERDUTY__ROUTING_KEY", "PAGERDUTY_ROUTING_KEY"],
)
def test_a_blank_variable_is_an_error_too(read, monkeypatch, name):
    monkeypatch.setenv(f"KVWATCH_{name}", "")

    with pytest.raises(InputError, match=f"KVWATCH_{name}: .*(blank|empty)"):
        read(f"deployment: production\n{FLEET}")


def test_a_blank_flag_or_mode_is_an_error_too(read, monkeypatch):
    with pytest.raises(InputError, match="router: it is blank"):
        read("# nothing", router="")
    monkeypatch.setenv("KVWATCH_MODE", " ")
    with pytest.raises(InputError, match="KVWATCH_MODE=''"):
        mode_from_environment()


def test_a_harmless_blank_variable_leaves_the_files_value(read, monkeypatch):
    for name in ("_ENGINES", "_FLEET__LEASE_S", "API_KEY"):
        monkeypatch.setenv(f"KVWATCH_{name}", "")

    config = read("engines: [http://127.0.0.1:1]")

    assert (config.engines, config.fleet) == (["http://127.0.0.1:1"], None)


@pytest.mark.parametrize(
    "text",
    [f"engines: [{'a,' * 400_000}]", "- a\n" * 200_000, "---\n" * 200_000, "- " * 400_000],
    ids=["a list in brackets", "a list of lines", "documents", "levels"],
)
def test_reading_stops_at_the_limit(read, monkeypatch, text):
    fetch, tokens = yaml.SafeLoader.fetch_more_tokens, []
    monkeypatch.setattr(sources, "_MAX_VALUES", 1000)
    monkeypatch.setattr(yaml.SafeLoader, "fetch_more_tokens", lambda s: tokens.append(fetch(s)))

    with pytest.raises(InputError, match=re.escape("exceeds the limit of 20,000 values")):
        read(text)

    assert len(tokens) < 5000


def test_aliases_count_as_if_they_were_written_out(read):
    with pytest.raises(InputError, match="aliases written out"):
        read(f"engines: [&a {'h' * 10_000}{', *a' * 200}]")
