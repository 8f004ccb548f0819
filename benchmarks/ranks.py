"""A decode rank without an engine: the hooks' real reporter, called as the gate calls it."""

import time

from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.core.reports import ACTIVE, PASSED, Check, Handoff, Total
from kvwatch.engine_hooks.runtime.reporter import Reporter
from tests.unit.samples import facts

_STEP_S = 0.02
_OUTCOMES = dict.fromkeys([Check.LENGTH, Check.CHECKSUM, Check.OWNERSHIP], PASSED)
_AMOUNTS = {
    Total.RESERVED_TOKENS: 4096,
    Total.WRITTEN_TOKENS: 4096,
    Total.RESERVED_PAGES: 64,
    Total.WRITTEN_PAGES: 64,
    Total.UNWRITTEN_PAGES: 0,
}


def serve(folder, number, orders):
    """For each order, sends back how many handoffs and findings it made, and in how long."""
    reporter = Reporter(folder, Mode.OBSERVE)
    # As with data-parallel attention, each rank has requests of its own.
    reporter.facts = facts(rank=number, leader=True)
    reporter.coverage = {check.value: ACTIVE for check in Check}
    reporter.start()
    while True:
        rate, finding_every, seconds = orders.recv()
        began, made, found = time.monotonic(), 0, 0
        while made < rate * seconds:
            time.sleep(_STEP_S)
            while made < rate * min(seconds, time.monotonic() - began):
                made += 1
                reporter.count_handoff(Handoff.VERIFIED, _OUTCOMES)
                for total, amount in _AMOUNTS.items():
                    reporter.add(total, amount)
                if finding_every and made % finding_every == 0:
                    found += 1
                    reporter.report(Kind.UNWRITTEN_PAGES, "a benchmark", request_id=f"r{made}")
        orders.send((made, found, time.monotonic() - began))
