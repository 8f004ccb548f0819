"""What the hooks leave in the shared folder, and what they read from it."""

from kvwatch.core import records
from kvwatch.core.control import Control
from kvwatch.core.modes import Mode
from kvwatch.engine_hooks.reporter import Reporter
from tests.unit.samples import facts

PAGERDUTY_SECRET = "signing secret"


def spool(folder, *findings):
    for finding in findings:
        (folder.spool / f"{finding.time:020.6f}-{finding.id}.json").write_bytes(
            records.encode(finding)
        )


def rank(folder, mode=Mode.ENFORCE, **changes):
    reporter = Reporter(folder, mode)
    reporter.facts = facts(**changes)
    reporter.flush()
    return reporter


def latched(folder):
    return set(Control.decode(folder.control.read_bytes()).latches)


def stored(agent):
    return agent.store.findings(1000, None, None, None)[::-1]
