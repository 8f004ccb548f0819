"""The latch inside the engines. The switch sets it; this sees that none serves on."""

from kvwatch.agent.actions.base import SKIPPED, Action, ActionError, Outcome
from kvwatch.agent.actions.holdouts import Holdouts
from kvwatch.agent.actions.jobs import JobBoard
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.errors import FormatError
from kvwatch.core.reports import ACTIVE, Check, EngineReport

NAME = "engines"
_NO_HOOKS = Outcome("no hooks report on it here", SKIPPED)
_LISTED = 8


class EngineLatch(Action):
    def __init__(
        self, node: Node, switch: Switch, fleet: Fleet, holdouts: Holdouts, board: JobBoard
    ) -> None:
        super().__init__(NAME, node)
        self._switch = switch
        self._fleet = fleet
        self._holdouts = holdouts
        self._inventory = holdouts.inventory
        self._board = board

    def disable(self, state: ModelState) -> Outcome:
        try:
            is_written = self._switch.file.read().disables(state.name)
        except (OSError, FormatError):
            is_written = False
        if not is_written:
            raise ActionError(f"the latch is not in {self._switch.file.path}")
        engines = self._inventory.engines(self._fleet.peers(), state.name)
        if serving := self._holdouts.find(state, engines, self._board.jobs(state.name)):
            named = "; ".join(f"{found.engine} ({found.why})" for found in serving[:_LISTED])
            raise ActionError(f"not seen to refuse: {named}")
        ranks = sum(rank.report.disabled for engine in engines for rank in engine.ranks)
        return Outcome(f"{ranks} hooked ranks refuse") if ranks else _NO_HOOKS

    def dry_run(self, model: str, drill: str) -> Outcome:
        try:
            self._switch.rewrite()
        except OSError as error:
            raise ActionError(f"cannot write the control file: {error.strerror}") from None
        ranks = [report for report in self._inventory.ranks.live() if report.facts.model == model]
        if deaf := [report for report in ranks if report.coverage.get(Check.LATCH.value) != ACTIVE]:
            raise ActionError(f"these would not obey a latch: {_names(deaf)}")
        if bare := self._holdouts.foresee(self._inventory.engines(self._fleet.peers(), model)):
            raise ActionError(
                f"no latch reaches {', '.join(bare[:_LISTED])}, and no router, load balancer or"
                " action is set up to stop its traffic"
            )
        return Outcome(f"all {len(ranks)} hooked ranks follow the latch") if ranks else _NO_HOOKS


def _names(reports: list[EngineReport]) -> str:
    return ", ".join(f"{r.facts.engine} rank {r.facts.rank}" for r in reports[:_LISTED])
