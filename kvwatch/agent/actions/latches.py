"""Sees that a latch holds, in this node's engines and on the other nodes."""

from kvwatch.agent.actions.base import SKIPPED, Action, ActionError, JobBoard, Outcome
from kvwatch.agent.actions.holdouts import Holdouts
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.model.members import LIVE, LOST
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.messages import FormatError
from kvwatch.core.reports import ACTIVE, Check, EngineReport

ENGINES = "engines"
_NO_HOOKS = Outcome("no hooks report on it here", SKIPPED)
_LISTED = 8
FLEET = "fleet"


class EngineLatch(Action):
    def __init__(
        self, node: Node, switch: Switch, fleet: Fleet, holdouts: Holdouts, board: JobBoard
    ) -> None:
        super().__init__(ENGINES, node)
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


class FleetLatch(Action):
    def __init__(self, node: Node, fleet: Fleet) -> None:
        super().__init__(FLEET, node)
        self._fleet = fleet

    def covers(self, state: ModelState) -> bool:
        return state.is_out_everywhere

    def disable(self, state: ModelState) -> Outcome:
        fleet = self._fleet
        if not fleet.has_published(state.name):
            why = fleet.problem or "not written yet"
            raise ActionError(f"the latch is not in {fleet.store_name}: {why}")
        # A lost agent's engines may well be serving.
        peers = [
            peer
            for peer in fleet.peers()
            if peer.state == LIVE or (peer.state == LOST and peer.serves(state.name))
        ]
        if late := [p.member.name for p in peers if not p.has_latched(state.name, state.outage)]:
            raise ActionError(f"{len(late)} nodes have not confirmed: {', '.join(late[:10])}")
        return Outcome(f"{len(peers)} other nodes have the latch")

    def dry_run(self, model: str, drill: str) -> Outcome:
        if problem := self._fleet.problem:
            raise ActionError(f"{self._fleet.store_name} is unreachable: {problem}")
        return Outcome(f"{self._fleet.store_name} is connected")
