"""`kvwatch check`, and the agent's use of the same checks."""

import contextlib
import http.server
import threading

import httpx
import pytest

from kvwatch.lab.cluster import MODEL, ROLES
from kvwatch.lab.process import HOST, free_port, wait_until
from tests.engine import traffic

without_hooks = pytest.mark.hooks(prefill=False, decode=False)


def check(deployment, *options):
    """The exit status, and each check's results by status."""
    status, document = deployment.kvwatch("check", *options)
    return status, {(result["check"], result["status"]): result for result in document["results"]}


def by_logs(deployment, *options):
    logs = (f"--{role}={deployment.lab.processes[role].log}" for role in ROLES)
    return check(deployment, *logs, *options)


@without_hooks
@pytest.mark.setups("0.5.19")
def test_the_short_pool_is_refused_live_and_from_logs_alone(deployment):
    for status, results in (check(deployment, "--router", deployment.router), by_logs(deployment)):
        assert status == 1
        assert (
            "768 tokens, fewer than the context length of 2048" in results["pool", "fail"]["detail"]
        )
        assert results["input_limit", "fail"]["values"]["prefill_longest_prompt"] == 761
        assert ("deferred_release", "unknown") in results


@without_hooks
@pytest.mark.setups("1.0.1")
def test_a_sound_deployment_is_safe_unless_a_node_cannot_be_reached(deployment):
    router = ("--router", deployment.router)
    version = ("--assume-version", "1.0.1")
    for status, results in (check(deployment, *router), by_logs(deployment, *version)):
        assert status == 0
        assert {("pool", "pass"), ("input_limit", "pass"), ("kv_dtype", "pass")} <= {*results}

    assert by_logs(deployment)[0] == 3
    assert check(deployment, *router, "--strict")[0] == 1
    assert check(deployment, *router, f"--decode=http://{HOST}:{free_port()}")[0] == 3


@pytest.mark.setups("1.0.1")
def test_with_hooks_every_check_can_be_seen_to_pass(deployment):
    traffic.generate(deployment.router, text="Hello").raise_for_status()

    status, results = check(deployment, "--router", deployment.router, "--strict")

    assert (status, {status for _, status in results}) == (0, {"pass"}), results
    # 3 layers of keys and values, 3 heads of 64, 16 tokens, and 4 bytes.
    assert results["transfer_batches", "pass"]["values"]["page_bytes"] == 73_728
    for agent in deployment.agents.values():
        assert "unsafe_config" not in repr(agent.findings())


@pytest.mark.on_new_engines
@pytest.mark.setups("0.5.19", "tp3")
def test_the_agent_holds_back_the_new_short_prefill_node_and_not_decode(deployment):
    prefill = deployment.agents["prefill"]
    wait_until(lambda: prefill.status()["models"][0]["held_engines"], "the hold", 30)

    assert prefill.get(f"/readyz/{MODEL}").status_code == 503
    assert deployment.decode.get(f"/readyz/{MODEL}").status_code == 200
    failed = {f["detail"].split(":")[0] for f in prefill.findings() if f["kind"] == "unsafe_config"}
    assert failed == {"pool", "over_length_fix", "deferred_release"}


@contextlib.contextmanager
def patient_proxy(upstream):
    """Finishes a request whether or not its client is still there."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            headers = {"Content-Type": "application/json"}
            options = {"content": body, "headers": headers, "timeout": 120, "trust_env": False}
            response = httpx.post(upstream + self.path, **options)
            with contextlib.suppress(OSError):
                self.send_response(response.status_code)
                self.end_headers()
                self.wfile.write(response.content)

    with http.server.ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://{HOST}:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.setups("0.5.19", ci=())
def test_the_proxy_trial_tells_a_proxy_that_aborts_from_one_that_does_not(deployment):
    deployment.lab.inject(None, delay_s=2.5)  # a handoff must outlast the engine's 4 s poll
    router = ("--router", deployment.router)

    with patient_proxy(deployment.router) as proxy:
        assert ("proxy_abort", "pass") in check(deployment, *router, "--proxy", proxy)[1]
    assert ("proxy_abort", "fail") in check(deployment, *router, "--proxy", deployment.router)[1]

    assert deployment.findings() == []
    assert deployment.ranks()[0]["counters"]["totals"]["mid_transfer_aborts"] > 0
