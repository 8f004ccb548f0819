import pytest

from kvwatch.agent.config import Config, load
from kvwatch.core.errors import InputError

SAMPLE = """\
deployment: café
mode: block
router: http://127.0.0.1:8000/v1
engines:
  - http://127.0.0.1:30000
actions:
  blind: warn
canary:
  interval_s: 60
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "kvwatch.yaml"


def test_no_file_is_needed_and_an_empty_one_changes_nothing(file):
    file.write_text("# nothing yet\ncanary:\n  # enabled: false\n")

    assert load(None, {}) == load(file, {}) == Config()
    assert Config().listen == "127.0.0.1:19710"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_as_editors_save_it(file, encoding, newline):
    file.write_text(SAMPLE, encoding, newline=newline)

    assert load(file, {}) == Config(
        deployment="café",
        mode="block",
        router="http://127.0.0.1:8000",
        engines=["http://127.0.0.1:30000"],
        actions={"blind": "warn"},
        canary={"interval_s": 60},
    )


def test_flags_override_the_file(file):
    file.write_text(SAMPLE, "utf-8")

    config = load(file, {"mode": "observe", "router": None, "engines": []}, no_canary=True)

    assert (config.mode, config.canary.enabled, config.canary.interval_s) == ("observe", False, 60)
    assert config.router and config.engines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("mode: block\nrouterr: x", "line 2: routerr: no such setting"),
        ("canary:\n  interval: 5", "line 2: canary.interval: no such setting"),
        ("canary:\n  interval_s: 15m", "line 2: canary.interval_s: .* valid number"),
        ("canary:\n  interval_s: yes", "line 2: canary.interval_s: .* number"),
        ("mode: block\nmode: observe", "line 2: mode is set twice"),
        ("mode: off", "line 1: mode: .*'observe', 'block' or 'enforce'"),
        ("actions:\n  leak: warn", "line 2: actions.leak: .*'unwritten_pages'"),
        ("actions:\n  blind: ignore", "line 2: actions.blind: .*'disable'"),
        ("listen: localhost", "line 1: listen: 'localhost' is not HOST:PORT"),
        ("engines: [node-1]", "line 1: engines.0: 'node-1' is not an address"),
        ("1: 2", "line 1: 1: no such setting"),
        ("- mode", "must hold settings"),
        ("mode: [", "line 1: not valid YAML"),
        ("mode: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("#" * (2**20 + 1), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_line(file, content, message):
    file.write_text(content)

    with pytest.raises(InputError, match=message):
        load(file, {})


def test_a_missing_file_is_named(file):
    with pytest.raises(InputError, match=r"kvwatch\.yaml: No such file"):
        load(file, {})
