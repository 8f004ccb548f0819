"""The latch inside the engines. The switch sets it; this sees that none serves on."""

from typing import TYPE_CHECKING

from kvwatch.agent.actions.base import SKIPPED, Action, ActionError, Outcome
from kvwatch.agent.engines import holdouts
from kvwatch.agent.state import ModelState
from kvwatch.core.errors import FormatError
from kvwatch.core.reports import ACTIVE, Check, EngineReport

if TYPE_CHECKING:
    from kvwatch.agent.service import Agent

NAME = "engines"
_NO_HOOKS = Outcome("no hooks report on it here", SKIPPED)
_LISTED = 8


class EngineLatch(Action):
    def __init__(self, agent: "Agent") -> None:
        super().__init__(NAME, agent.config.deployment, agent.node)
        self._agent = agent

    def take_out(self, state: ModelState) -> Outcome:
        agent = self._agent
        try:
            is_written = agent.switch.file.read().disables(state.name)
        except (OSError, FormatError):
            is_written = False
        if not is_written:
            raise ActionError(f"the latch is not in {agent.switch.file.path}")
        engines, jobs = agent.roster.engines(state.name), agent.actions.jobs(state.name)
        if serving := holdouts.find(agent, state, engines, jobs):
            named = "; ".join(f"{found.engine} ({found.why})" for found in serving[:_LISTED])
            raise ActionError(f"not seen to refuse: {named}")
        ranks = sum(rank.report.disabled for engine in engines for rank in engine.ranks)
        return Outcome(f"{ranks} hooked ranks refuse") if ranks else _NO_HOOKS

    def rehearse(self, model: str, drill: str) -> Outcome:
        try:
            self._agent.switch.rewrite()
        except OSError as error:
            raise ActionError(f"cannot write the control file: {error.strerror}") from None
        ranks = [report for report in self._agent.ranks.live() if report.facts.model == model]
        if deaf := [report for report in ranks if report.coverage.get(Check.LATCH.value) != ACTIVE]:
            raise ActionError(f"these would not obey a latch: {_names(deaf)}")
        if bare := holdouts.foresee(self._agent, model):
            raise ActionError(
                f"no latch reaches {', '.join(bare[:_LISTED])}, and no router, load balancer or"
                " action is set up to stop its traffic"
            )
        return Outcome(f"all {len(ranks)} hooked ranks follow the latch") if ranks else _NO_HOOKS


def _names(reports: list[EngineReport]) -> str:
    return ", ".join(f"{r.facts.engine} rank {r.facts.rank}" for r in reports[:_LISTED])
