"""`--allow-auto-truncate`, which 1.0 applies before the scheduler sees a prompt."""

import concurrent.futures

import pytest

from kvwatch.lab import customers
from tests.engine import traffic

# A short pool gives the same limit, but at this page size prefill then rejects what it has cut.
CONTEXT = 768
LIMIT = CONTEXT - 6


@pytest.mark.setups("1.0.1")
def test_a_prompt_that_prefill_alone_truncates_is_a_leak_and_two_prompts_are_not(deployment):
    lab = deployment.lab
    flags = ("--allow-auto-truncate", f"--context-length={CONTEXT}")
    lab.add({"prefill2": lab.spec.prefill_pool}, hooks=True, flags=flags)
    try:
        lab.route("prefill2", "decode")
        assert customers.complete(deployment.router, "Hello", 2).status == 200

        prompt = traffic.tokens(LIMIT, "truncated")
        for room, on_prefill in enumerate([prompt[:100], [*prompt[::-1], 9]], 8000):
            pairing = lab.pairing(room, "prefill2")
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(traffic.generate, lab.url("prefill2"), input_ids=on_prefill, **pairing)
                answer = traffic.generate(lab.url("decode"), input_ids=prompt, **pairing)
            assert answer.status_code == 500
        assert {finding["kind"] for finding in deployment.findings()} == {"mispaired_request"}
        assert not deployment.is_disabled()

        reply = customers.complete(deployment.router, customers.LONG_PROMPT)

        assert (reply.status >= 500, reply.text) == (True, None)
        deployment.wait_until_disabled()
        leak = next(f for f in deployment.findings() if f["kind"] != "mispaired_request")
        assert (leak["kind"], leak["action"]) == ("unwritten_pages", "disable")
        assert (leak["counts"]["reserved_tokens"], leak["counts"]["written_tokens"]) == (
            1503,
            LIMIT,
        )
        assert "--allow-auto-truncate" in leak["detail"]
    finally:
        lab.remove("prefill2")
