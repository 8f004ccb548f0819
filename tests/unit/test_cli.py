"""The commands, against a real agent process on loopback."""

import json
import subprocess
import sys

import httpx
import pytest

from kvwatch.cli import agent_client
from kvwatch.core.folder import Folder
from kvwatch.lab.agents import LabAgent
from kvwatch.lab.process import free_port, wait_until
from tests.unit.agent.node import spool
from tests.unit.samples import MODEL, finding


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with LabAgent(tmp_path_factory.mktemp("cli") / "shared") as agent:
        yield agent


@pytest.fixture
def agent(running, monkeypatch):
    monkeypatch.setenv("KVWATCH_AGENT", running.url)
    monkeypatch.setenv("KVWATCH_DIR", str(running.shared))
    return running


@pytest.mark.parametrize("model", [MODEL, "a b%2F?#é", "..", "/models/x/", "x/disable", "[bold]"])
def test_any_model_name_can_be_disabled_and_enabled(agent, kvwatch, model):
    def state():
        models = json.loads(kvwatch("status", "--json")[1])["models"]
        return {m["name"]: m["state"] for m in models}[model]

    status, out, err = kvwatch("disable", model, "--reason", "it leaks")
    latched = f"The name {model} is latched.\n"
    assert (status, out, state()) == (0, latched, "disabled")
    assert "nothing known serves" in err
    assert f" {model} " in kvwatch("status")[1]

    status, out, _ = kvwatch("enable", model, "--reason", "mended", "--force")
    assert (status, out) == (0, f"{model} is now serving.\n")
    assert state() == "serving"


def test_the_mode_is_set_and_shown(agent, kvwatch):
    assert kvwatch("mode", "block")[:2] == (0, "block\n")
    assert json.loads(kvwatch("mode", "--json")[1]) == {"mode": "block"}


def test_findings_are_listed_with_no_escape_code_from_a_request_id(agent, kvwatch):
    spool(Folder(agent.shared), finding(model="listed", request_id="[red]\x1b[2Jid"))
    wait_until(agent.findings, "the finding", 10)

    status, out, _ = kvwatch("findings", "--model", "listed")

    assert status == 0
    assert "[red]\ufffd[2Jid" in out
    assert json.loads(kvwatch("findings", "--json")[1])["findings"][0]["kind"] == "unwritten_pages"


def test_a_silence_is_made_listed_and_ended(agent, kvwatch):
    made = json.loads(kvwatch("silence", "1h30m", "--reason", "new racks", "--json")[1])

    assert made["until"] - made["since"] == pytest.approx(5400)
    assert "new racks" in kvwatch("silence")[1]
    assert kvwatch("silence", "--end", made["id"])[0] == 0
    assert kvwatch("silence")[1] == "No silence is in force.\n"


def test_an_enable_that_can_check_nothing_is_refused_and_is_in_the_report(agent, kvwatch):
    kvwatch("disable", "reported", "--reason", "it leaks")

    status, _, err = kvwatch("enable", "reported", "--reason", "mended")

    assert (status, "no engine of it answers" in err) == (1, True)
    assert "| enable refused |" in kvwatch("report", "reported")[1]


def test_a_refusal_exits_1(agent, kvwatch, monkeypatch):
    assert kvwatch("enable", "no such model", "--reason", "r")[0] == 1
    assert kvwatch("status", "--agent", f"127.0.0.1:{free_port()}")[0] == 1
    monkeypatch.setenv("KVWATCH_TOKEN", "wrong")

    status, _, err = kvwatch("disable", MODEL, "--reason", "r")

    assert (status, err) == (1, "kvwatch: refused (401): a valid bearer token is needed\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("frobnicate", "No such command"),
        ("disable m", "--reason"),
        ("mode off", "': 'off' is not one of 'observe'"),
        ("disable m --reason=", "reason"),
        ("disable m --reason=r --token-file=/nonexistent", "cannot read the token"),
        ("mode loud", "'loud' is not one of"),
        ("findings --limit=5000", "limit"),
        ("silence 30 --reason=r", "not a duration"),
        ("silence 8d --reason=r", "604800"),
        ("silence 1h", "--reason"),
        ("silence --reason=r", "how long"),
        ("silence 1h --reason=r --class=leak", "leak can never be silenced"),
        ("run --check-config --config=/nonexistent", "No such file"),
        ("check", "name the engines"),
        ("check --prefill=/nonexistent", "No such file"),
        ("check --prefill=/", "Is a directory"),
        ("check --prefill=node-1:30000", "write http://node-1:30000"),
        ("check --prefill=x --backport=all", "choose from over-length"),
        ("check --prefill=x --assume-version=new", "must be a release"),
        ("check --prefill=x --link-gbit=nan", "--link-gbit"),
        ("check --prefill=x --json --junit", "choose one"),
        ("audit x", "--limit"),
        ("audit x --limit=0", "--limit"),
        ("audit /nonexistent --limit=5", "No such file"),
        ("audit x --limit=5 --column=size=n", "FIELD is one of prompt_tokens"),
        ("probe localhost", "not an address"),
        ("run --listen=19710", "not HOST:PORT"),
        ("run --config=/nonexistent", "No such file"),
        ("run --listen={agent}", "cannot listen"),
        ("run --listen={free}", "another agent is already running"),
        ("lab build --sglang=0.1", "choose from 0.5.19"),
    ],
)
def test_bad_input_exits_2_with_one_line_that_names_the_cause(agent, kvwatch, command, cause):
    addresses = {"agent": agent.url.removeprefix("http://"), "free": f"127.0.0.1:{free_port()}"}

    status, out, err = kvwatch(*command.format(**addresses).split())

    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_checking_the_config_refuses_the_mode_that_a_start_would(kvwatch, monkeypatch):
    monkeypatch.setenv("KVWATCH_MODE", "obsrve")

    status, _, error = kvwatch("run", "--check-config")

    assert (status, "KVWATCH_MODE='obsrve'" in error) == (2, True)


def test_an_install_without_the_agents_libraries_says_so_in_one_line():
    script = "import sys, kvwatch.__main__ as m; sys.modules['typer'] = None; m.main()"

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith("kvwatch: typer is missing")


def test_an_answer_without_end_is_refused_at_its_limit(kvwatch, monkeypatch):
    endless = httpx.MockTransport(lambda _: httpx.Response(200, content=iter([b" " * 2**20] * 9)))
    monkeypatch.setattr(httpx, "HTTPTransport", lambda **_: endless)
    monkeypatch.setattr(agent_client, "_MAX_ANSWER_MIB", 1)

    status, _, err = kvwatch("status")

    assert (status, "larger than the limit of 1 MiB" in err) == (1, True)
