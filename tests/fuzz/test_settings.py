"""Settings, secrets, addresses, versions and durations. Nothing is connected to."""

import os
from unittest import mock

import httpx
import pytest
import yaml
from hypothesis import example
from hypothesis import strategies as st

from kvwatch.agent.config import schema
from kvwatch.agent.config.values import split_address
from kvwatch.canary import keys
from kvwatch.cli import operate
from kvwatch.cli.agent_client import AgentClient
from kvwatch.core.folder import Folder
from kvwatch.core.messages import InputError
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engines import versions
from kvwatch.engines.http import base_url
from kvwatch.grafana.server import Grafana
from kvwatch.support.releases import is_known
from kvwatch.telemetry import export
from tests.fuzz import damage
from tests.fuzz.harness import cpu_limit, fuzz, refusing

SECRET = "0123456789abcdef" * 2
URL = "http://127.0.0.1:1"
SETTINGS = {
    "deployment": "prod",
    "listen": "127.0.0.1:19710",
    "mode": "block",
    "engines": [URL],
    "credentials": [{"name": "me", "role": "read", "token": {"file": "secret"}}],
    "actions": {"blind": "warn"},
    "switch": {
        "webhooks": [{"name": "w", "url": f"{URL}/hook", "secret": {"env": "SECRET"}}],
        "commands": [{"name": "c", "disable": ["true"], "timeout_s": 5}],
    },
    "fleet": {"endpoints": [URL], "lease_s": 10},
    "pagerduty": {"url": "https://127.0.0.1:1", "routing_key": {"env": "SECRET"}},
    "retention": {"days": 30},
    "canary": {"interval_s": 60, "tokens_per_hour": 1000, "signals": ["echo"]},
    "preflight": {"backports": ["over-length"], "assume_version": "0.5.22"},
}
_ANCHORS = b'canary: &a {interval_s: "6\\U00000030"}\nretention: !!map\n  <<: [{days: 1}]\n'
ADDRESSES = ["http://127.0.0.1:8000/v1/", "https://[::1]:1/a", "http://me:hunter2@h.test"]
# What a variable or an argument can hold.
_from_a_shell = damage.spliced(b"on", b"12", b"/a", b"{env: SECRET}", b"[echo]", b"otlp").map(
    lambda content: os.fsdecode(content.replace(b"\0", b""))
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", SECRET)
    (tmp_path / "secret").write_text(SECRET)

    def load(content):
        (tmp_path / "config.yaml").write_bytes(content)
        return schema.load(tmp_path / "config.yaml", {})

    return load


def assert_refused_or_valid(load, content):
    try:
        load(content).model_dump_json()
    except InputError as error:
        assert "config.yaml" in str(error) or "KVWATCH__" in str(error)
        assert SECRET not in str(error)


@fuzz(cost=3, content=damage.documents(SETTINGS))
@example(content=b'{"a\\udc80": 1}')
def test_a_wrong_setting_is_refused_with_its_place(load, content):
    assert_refused_or_valid(load, content)


@fuzz(cost=2, content=damage.spliced(yaml.safe_dump(SETTINGS).encode(), _ANCHORS) | st.binary())
@example(content=b'node: "\\UFFFFFFFF"')
@example(content=b'node: "\\U00110000"')
def test_damaged_yaml_is_refused_with_its_place(load, content):
    assert_refused_or_valid(load, content)


_PLACES = ["NODE", "LISTEN", "ROUTER", "API_KEY", "CANARY", "CANARY__SIGNALS", "MODE__X", "__", ""]


@fuzz(variables=st.dictionaries(st.sampled_from(_PLACES), _from_a_shell, min_size=1, max_size=2))
@example(variables={"A\udc80": "1"})
def test_a_wrong_variable_is_refused_by_name(load, variables):
    with mock.patch.dict(os.environ, {f"KVWATCH__{n}": value for n, value in variables.items()}):
        assert_refused_or_valid(load, b"mode: block")


_HOOK_VARIABLES = ["DIR", "MODE", "CHECKSUM", "LEDGER", "SCRUB", "SWEEP_PAGES", "ASSUME_VERSION"]


@fuzz(name=st.sampled_from([*_HOOK_VARIABLES, "TENANT"]), value=_from_a_shell)
@example(name="DIR", value="~no-such-user/kvwatch")
@example(name="ASSUME_VERSION", value="9" * 5000 + ".0.0")
def test_no_variable_stops_an_engine_or_switches_the_hooks_off_by_accident(name, value):
    with mock.patch.dict(os.environ, {f"KVWATCH_{name}": value}):
        settings = Settings.from_environment()

    assert settings.folder.root.is_absolute()
    assert (settings.mode and settings.ledger) or value.strip().lower() == "off"
    assert all(len(problem.encode()) < 1000 for problem in settings.problems)
    assert not is_known(settings.assumed_version or "")


_OTEL = ["SDK_DISABLED", "TRACES_EXPORTER", "EXPORTER_OTLP_ENDPOINT", "EXPORTER_OTLP_PROTOCOL"]


@fuzz(cost=2, variables=st.dictionaries(st.sampled_from(_OTEL), st.just("otlp") | _from_a_shell))
def test_telemetry_is_sent_only_when_asked_for_and_by_a_known_protocol(variables):
    wanted = export.wanted({f"OTEL_{name}": value for name, value in variables.items()})

    assert set(wanted.values()) <= set(export.PROTOCOLS)
    assert not wanted or {"TRACES_EXPORTER", "EXPORTER_OTLP_ENDPOINT"} & set(variables)


def _read_three_ways(load, file):
    """As a setting's secret, a command's token and the canary's key. None where it is refused."""
    readers = [
        lambda: load(b"api_key: {file: secret}").api_key.value,
        lambda: AgentClient(URL, file)._authorization()["Authorization"].removeprefix("Bearer "),
        lambda: keys.find(Folder(file.parent), file),
    ]
    read = [None] * len(readers)
    for at, reader in enumerate(readers):
        with refusing(InputError):
            read[at] = reader()
    return read


def _key_of(text):
    with mock.patch.dict(os.environ, {keys.VARIABLE: text}):
        return keys.find(Folder.from_environment())


_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


@fuzz(content=damage.spliced(*(f"{SECRET * 2}\r\n".encode(name) for name in _ENCODINGS)))
def test_every_reader_of_a_secret_file_gets_the_same_text(load, tmp_path, content):
    (tmp_path / "secret").write_bytes(content)

    secret, token, key = _read_three_ways(load, tmp_path / "secret")

    assert secret == token
    if secret and len(secret) >= keys.SHORTEST:
        assert key == _key_of(secret)


@pytest.mark.parametrize("encoding", _ENCODINGS)
def test_a_secret_file_may_be_saved_as_windows_saves_it(load, tmp_path, encoding):
    (tmp_path / "secret").write_bytes(f"{SECRET}\r\n".encode(encoding))

    assert _read_three_ways(load, tmp_path / "secret") == [SECRET, SECRET, _key_of(SECRET)]


def test_a_secret_file_over_the_limit_is_refused_and_not_cut(load, tmp_path):
    (tmp_path / "secret").write_text(SECRET + " " * 5000 + SECRET)

    assert _read_three_ways(load, tmp_path / "secret") == [None] * 3


@fuzz(typed=damage.spliced(*ADDRESSES))
@example(typed="http://v1")
@example(typed="http://h.test?")
@example(typed="http://xn--")
@example(typed="http://a..b")
@example(typed="http://h/\ud800")
def test_an_address_is_refused_or_can_have_a_route_appended(typed):
    with refusing(InputError):
        url = httpx.URL(f"{base_url(typed)}/route")

        assert url.raw_host.lower() == httpx.URL(typed.strip()).raw_host.lower()
        assert url.path.endswith("/route")
        url.raw_host.decode().encode("idna")  # as a socket would


@pytest.mark.parametrize("typed", ["me:hunter2@h", "http://me:hunter2/x@h", "htp:/me:hunter2@h"])
def test_a_mistyped_address_does_not_show_its_password(typed):
    with pytest.raises(InputError, match="must not hold credentials") as error:
        base_url(typed)
    assert "hunter2" not in str(error.value)


@fuzz(cost=2, typed=damage.spliced(*ADDRESSES))
@example(typed="http://xn--")
def test_grafanas_address_is_refused_or_has_an_origin_without_credentials(typed):
    with refusing(InputError):
        grafana = Grafana(typed, None)
        grafana.close()

        assert "@" not in grafana.origin


@fuzz(cost=2, typed=damage.spliced("127.0.0.1:19710", "[::1]:80"))
def test_a_listening_address_is_refused_or_has_a_port(typed):
    try:
        port = split_address(typed)[1]
    except ValueError:
        return
    assert 0 < port < 65536


@fuzz(version=damage.spliced("0.5.22", "1.0.1.post1+cu128", "v0.5.20rc1.dev3"))
@example(version="9" * 5000)
def test_a_version_that_has_a_later_fix_has_the_earlier_ones(version):
    verdicts = [versions.at_least(version, release) for release in ("0.5.20", "0.5.22", "1.0")]

    assert verdicts == sorted(verdicts, key=[True, None, False].index)
    assert not is_known(version) or version.lstrip("v")[0].isdigit()


@fuzz(cost=2, typed=damage.spliced("1h30m", "1.5 d", "90s"))
def test_a_duration_is_refused_or_finite(typed):
    try:
        seconds = operate._seconds(typed)
    except InputError as error:
        assert "is not a duration" in str(error)
    else:
        assert 0 <= seconds < 1e15


@fuzz(cost=2, line=damage.stretched(*ADDRESSES, "1.5h 30m", "1.0.1.post1+cu.1", length=100_000))
def test_a_long_value_takes_linear_time(line):
    with cpu_limit():
        versions.parse(line.text)
        for parse in (base_url, operate._seconds):
            with refusing(InputError):
                parse(line.text)
