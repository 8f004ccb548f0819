"""The agent as the daemon builds it, but with no loops or threads of its own."""

import contextlib

from kvwatch.agent.app import App, Outside, opened
from kvwatch.agent.config.schema import LiveConfig
from kvwatch.agent.intake.intake import BATCH
from kvwatch.agent.model.clocks import Clocks


def _no_pagerduty(*_):
    raise AssertionError("this agent was given no PagerDuty")


class Agent(App):
    def __init__(
        self,
        config,
        folder,
        client,
        *,
        transport=None,
        clocks=None,
        enqueue=_no_pagerduty,
        spawn=lambda work: work(),
    ):
        outside, stack = (
            Outside(client, transport, enqueue, spawn, clocks or Clocks()),
            contextlib.ExitStack(),
        )
        app = stack.enter_context(opened(LiveConfig(lambda: config), folder, outside))
        vars(self).update(vars(app))
        self.close = stack.close
        self.lists, self.reports, self.drill = (
            self.answerers[topic].__self__ for topic in ("findings", "history", "drill")
        )

    def take_findings(self):
        """Judge and store all that waits. What cannot be stored stays, and holds up no other."""
        self.intake._judge_all()
        for _ in range(1 + (len(self.backlog) + len(self.intake.held())) // BATCH):
            self.intake.store_some()
        if self.intake.failure:
            raise self.intake.failure

    def prune(self):
        kept = self.config.current.retention
        self.retention.step(kept.findings, kept.days * 86_400)

    def follow_fleet(self):
        self.fleet.follow()
        self.fleet.take_heard(self.answerers)
