import pytest

from kvwatch.lab import customers
from kvwatch.lab.cluster import ROLES
from tests.engine import traffic


@pytest.mark.setups("0.5.19")
def test_audit_lists_exactly_the_requests_that_the_hooks_saw_leak(deployment, tmp_path):
    """In observe mode the hooks give the truth to compare with, and change no answer."""
    logs = [deployment.lab.processes[role].log for role in ROLES]
    starts = [log.stat().st_size for log in logs]

    def send(tokens, **fields):
        prompt = traffic.tokens(tokens, "audit")
        return traffic.generate(deployment.router, 2, input_ids=prompt, **fields)

    for form in ("text", "json"):
        for role in ROLES:
            settings = {"log_requests": True, "log_requests_format": form}
            traffic.post(
                deployment.lab.url(role), "/configure_logging", settings
            ).raise_for_status()
        deployment.set_mode("observe")
        statuses = [send(n).status_code for n in (20, 761, 762, 3000)]
        statuses += [send(1200, stream=True).status_code]
        statuses += [customers.complete(deployment.router, customers.LONG_PROMPT, 2).status]
        deployment.set_mode("block")
        statuses += [send(900, stream=True).status_code]
        assert statuses == [200, 200, 200, 400, 200, 200, 200]
    for role, log, start in zip(ROLES, logs, starts, strict=True):
        (tmp_path / role).write_bytes(log.read_bytes()[start:])

    status, result = deployment.kvwatch("audit", *(tmp_path / r for r in ROLES), "--limit=761")

    leaked = [f["request_id"] for f in deployment.findings() if not f["blocked"]]
    assert (status, len(leaked), result["unreadable_lines"]) == (1, 6, 0)
    assert [response["request_id"] for response in result["responses"]] == leaked
    assert [response["prompt_tokens"] for response in result["responses"]] == [762, 1200, 1503] * 2
    assert "weather" not in repr(result)
