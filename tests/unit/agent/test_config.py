import pytest

from kvwatch.agent.config.schema import Config, load
from kvwatch.core.messages import InputError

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


def test_no_file_is_needed_and_one_of_comments_changes_nothing(file):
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
        ("node: a\nmode:\xa0block\nurl: b", "line 2: replace the no-break space"),
        ("canary:\n\xa0\xa0interval_s: 5", "line 2: replace the no-break space"),
        ("canary:\n\tinterval_s: 5", "line 2: .* spaces in place of tabs"),
        ("\n", "is empty"),
        ("- mode", "must hold settings"),
        ("mode: [", "line 1: not valid YAML"),
        ("mode: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("#" * (2**20 + 1), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_line(file, content, message):
    file.write_text(content, "utf-8")

    with pytest.raises(InputError, match=message):
        load(file, {})


def test_a_missing_file_is_named(file):
    with pytest.raises(InputError, match=r"kvwatch\.yaml: No such file"):
        load(file, {})


def test_values_are_read_as_written_and_not_as_yaml_would_guess(file):
    file.write_text("deployment: 1.10\nnode: no\ncanary:\n  interval_s: 010")

    config = load(file, {})

    assert (config.deployment, config.node, config.canary.interval_s) == ("1.10", "no", 10)


def test_case_and_the_spelling_of_accents_make_no_difference(file):
    command = "switch: {commands: [{name: 路由\u200d, scope: Node, disable: [env]}]}"
    file.write_text(f"deployment: cafe\u0301\nmode: Block\n{command}", "utf-8")

    config = load(file, {})

    assert (config.deployment, config.mode) == ("caf\xe9", "block")
    assert [(c.name, c.scope) for c in config.switch.commands] == [("路由\u200d", "node")]


def test_the_environment_overrides_the_file_and_is_named_in_errors(file, monkeypatch):
    file.write_text(SAMPLE, "utf-8")
    monkeypatch.setenv("KVWATCH__MODE", "observe")
    monkeypatch.setenv("KVWATCH__FLEET__ENDPOINTS", "[http://127.0.0.1:1, http://127.0.0.1:2]")

    assert (load(file, {}).mode, len(load(file, {}).fleet.endpoints)) == ("observe", 2)
    assert load(file, {"mode": "enforce"}).mode == "enforce"
    monkeypatch.setenv("KVWATCH__FLEET__USR", "x")
    with pytest.raises(InputError, match=r"KVWATCH__FLEET__USR: fleet\.usr: no such setting"):
        load(file, {})


def test_files_are_found_beside_the_config_and_no_secret_is_shown(file, kvwatch, monkeypatch):
    file.with_name("key").write_text("\ufeffhush-from-a-file-of-32-characters\r\n", "utf-8")
    file.write_text("api_key: {file: key}\ncanary: {key_file: key}")
    monkeypatch.setenv("KVWATCH_ADMIN_API_KEY", "hush-from-a-variable")

    config = load(file, {})
    status, out, _ = kvwatch("run", "--config", str(file), "--check-config", "--json")

    assert config.api_key.value == "hush-from-a-file-of-32-characters"
    assert config.admin_api_key.value == "hush-from-a-variable"
    assert config.canary.key_file == file.with_name("key")
    assert (status, "hush" in out + repr(config)) == (0, False)
    file.write_text("api_key: hush")
    status, _, err = kvwatch("run", "--config", str(file), "--check-config")
    assert (status, "line 1: api_key: a secret is given as" in err, "hush" in err) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [("actions: {blind: shout}", "line 1"), ("listen: 127.0.0.1:1", "listen needs a restart")],
)
def test_a_reload_keeps_the_old_settings_on_an_error(start, file, content, cause):
    agent = start()
    agent.config.read = lambda: load(file, {})
    file.write_text("actions: {blind: warn}")
    agent.settings.reload()

    file.write_text(content)
    with pytest.raises(InputError, match=cause):
        agent.settings.reload()

    assert agent.config.current.actions == {"blind": "warn"}
    assert cause in agent.config.problem
