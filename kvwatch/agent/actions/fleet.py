"""The latch on the other nodes. The fleet spreads it; this sees that each has it."""

from kvwatch.agent.actions.base import Action, ActionError, Outcome
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.model.members import LIVE, LOST
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState

NAME = "fleet"


class FleetLatch(Action):
    def __init__(self, node: Node, fleet: Fleet) -> None:
        super().__init__(NAME, node)
        self._fleet = fleet

    def covers(self, state: ModelState) -> bool:
        return state.is_out_everywhere

    def disable(self, state: ModelState) -> Outcome:
        fleet = self._fleet
        if not fleet.has_published(state.name):
            raise ActionError(f"the latch is not in etcd: {fleet.problem or 'not written yet'}")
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
            raise ActionError(f"etcd is unreachable: {problem}")
        return Outcome("etcd is connected")
