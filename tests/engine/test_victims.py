"""The report names those whose pages were read, by the engine's own page table."""

import collections
import json

import pytest

from kvwatch.lab import customers
from kvwatch.lab.faults import Fault
from tests.engine import traffic

_TENANTS = ("ada", "bo", "cy", "di", "ed")


def _complete(deployment, tenant, prompt, max_tokens):
    reply = customers.complete(deployment.router, prompt, max_tokens, user=tenant)
    return json.loads(reply.body)["id"]


def _logged_rows(deployment, since):
    """Each request's id and slots, in the order in which they ended."""
    for line in deployment.lab.processes["decode"].output()[since:].splitlines():
        if line.startswith("slots of "):
            name, *slots = line.split()[2:]
            yield name.partition("~")[0], slots


@pytest.mark.setups("0.5.19")
def test_the_report_names_exactly_those_whose_pages_the_leak_read(deployment):
    deployment.set_mode("observe")
    traffic.flush_caches(deployment.lab)
    since = len(deployment.lab.processes["decode"].output())
    deployment.lab.inject(Fault.LOG_SLOTS, "decode")
    tenants = {}
    for n, tenant in enumerate(_TENANTS):
        tenants[_complete(deployment, tenant, f"{tenant} says so. " * (105 + n), 3)] = tenant
    # The same slots are handed out again, so a later request covers part of the first's.
    traffic.flush_caches(deployment.lab)
    tenants[_complete(deployment, "flo", "Hello there. " * 30, 5)] = "flo"
    # A leak leaves what it has read where it was, so the second finds the same.
    readers = []
    for _ in range(2):
        traffic.flush_caches(deployment.lab)
        readers.append(_complete(deployment, "eve", customers.LONG_PROMPT, 1))
    deployment.let_reports_land()

    report = json.loads(deployment.decode.command("report", "--json"))

    holders, read = {}, {}
    for name, slots in _logged_rows(deployment, since):
        written = slots[:1] if name in readers else slots
        read[name] = collections.Counter(holders[slot] for slot in slots[len(written) :])
        holders |= dict.fromkeys(written, name)
    for reader in readers:
        named = {
            (victim["request_id"], victim["tenant"]): own["tokens"]
            for victim in report["victims"]
            for own in victim["reads"]
            if (own["request_id"], own["tenant"]) == (reader, "eve")
        }
        assert named == {(name, tenants.get(name)): n for name, n in read[reader].items()}
        assert {tenant for _, tenant in named} - {None} == {"flo", "ada", "bo", "cy", "di"}
    whole = {r["request_id"]: r["victims_complete"] for r in report["readers"]}
    assert [whole[reader] for reader in readers] == [True, True]
    assert "says so" not in json.dumps(report)
