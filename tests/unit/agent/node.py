"""What the hooks leave in the shared folder, and what they read from it."""

from kvwatch.agent.status.web.offenders import Offenders
from kvwatch.agent.status.web.render import StatusPage
from kvwatch.core import records
from kvwatch.core.control import Control, Mode
from kvwatch.core.folder import write_atomically
from kvwatch.engine_hooks.runtime.reporter import Reporter
from tests.unit.samples import MODEL, Clock, facts

PAGERDUTY_SECRET = "signing secret"
ROUTING_KEY = "0123456789abcdef" * 2


class WallClock(Clock):
    """Time passes through `now`. `lead_s` sets the clock, and no time passes."""

    lead_s = 0

    def __call__(self):
        return self.now + self.lead_s


def spool(folder, *findings):
    for finding in findings:
        path = folder.spool / f"{finding.time:020.6f}-{finding.id}.json"
        write_atomically(path, records.encode(finding), durable=False)


def rank(folder, mode=Mode.ENFORCE, **changes):
    reporter = Reporter(folder, mode)
    reporter.facts = facts(**changes)
    reporter.flush()
    return reporter


def latched(folder):
    return set(Control.decode(folder.control.read_bytes()).latches)


def stored(agent):
    return agent.db.findings(1000)[::-1]


def force(agent, model=MODEL):
    agent.take_findings()
    return agent.reader.enable.enable(model, "me", "mended", forced=True)


def tick(agent, seconds=0):
    """Let time pass, then run each of the daemon's loops once."""
    agent.clocks.wall.now += seconds
    agent.monitor.step()
    agent.take_findings()
    agent.actions.step()
    agent.evaluator.step()
    for leaks in (True, False):
        agent.sender.step(leaks=leaks)


def disk_error(*_, **__):
    raise OSError(28, "No space left on device")


def status_page(agent):
    offenders = Offenders(agent.db, agent.lists, agent.actions.spawn, agent.clocks)
    return StatusPage(agent.reader, offenders)
