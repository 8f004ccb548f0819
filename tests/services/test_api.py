"""The API of an agent process: over TLS, and under generated requests."""

import contextlib
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from kvwatch.lab.process import inherited_env
from tests.services.certificates import Certificates
from tests.services.nodes import Node, eventually, start_all

# For a disabled model, 503 is this route's purpose.
SETTINGS = """
[[operations]]
include-path = "/readyz/{model}"
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "503"]

# Any other name would only get a 404.
[[operations]]
include-path = "/v1/models/{model}/enable"
parameters = { "path.model" = "model" }
"""
# Or most of a long run's changes would be answered 429, and so go untried.
WITHIN_THE_RATE = """
[[operations]]
include-path-regex = "enable|mode$|silences|drill|reload"
rate-limit = "10/s"
"""


def test_commands_and_a_drill_work_over_tls(stack, tmp_path, monkeypatch, kvwatch):
    tls = Certificates(tmp_path / "tls")
    node = Node(tmp_path, "node", tls={"cert_file": tls.cert_file, "key_file": tls.key_file})
    node.launch()
    stack.push(node)
    url = node.url.replace("http:", "https:")
    monkeypatch.setenv("KVWATCH_AGENT", url)
    monkeypatch.setenv("KVWATCH_DIR", str(node.shared))

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/healthz", verify=tls.for_client(), trust_env=False, timeout=1)

    eventually(is_up, "the agent to start")
    status, _, said = kvwatch("disable", "model", "--reason", "a test")
    assert (status, "set KVWATCH_CA_FILE" in said, node.latches()) == (1, True, set())
    with pytest.raises(httpx.TransportError):
        node.get("/healthz")

    monkeypatch.setenv("KVWATCH_CA_FILE", tls.ca_file)
    assert kvwatch("disable", "model", "--reason", "a test")[0] == 0
    assert node.latches() == {"model"}
    assert kvwatch("drill")[0] == 0


@pytest.mark.timeout(3600)
def test_schemathesis_finds_no_server_error(stack, tmp_path, scale):
    (node,) = start_all(stack, Node(tmp_path, "node"))
    node.find("model")
    (tmp_path / "schemathesis.toml").write_text(SETTINGS + scale("", WITHIN_THE_RATE))
    command = [
        Path(sys.executable).with_name("schemathesis"),
        *("run", f"{node.url}/openapi.json", "--no-color", "--seed=6"),
        *("--header", f"Authorization: {node.bearer()['Authorization']}"),
        "--checks=not_a_server_error",
        f"--max-examples={scale(5, 200)}",
        f"--phases={scale('fuzzing', 'coverage,fuzzing')}",
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env=inherited_env(), capture_output=True, text=True
    )

    print(done.stdout[-3000:])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in node.process.output()
    assert len(node.latches()) > 1
