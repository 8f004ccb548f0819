"""Divides a model's lanes among the agents of a fleet.

Each agent tells the others what it probes. They stand in one order: the holder of the model's
claim, then the rest by their ids, and removed nodes last. Each takes those of its lanes that pass
something that nobody before it probes. So whatever any agent can reach is probed, and only once.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kvwatch.agent.checks.canary.targets import Targets, endpoint_name, names_of
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.model.members import LIVE, Member
from kvwatch.canary import lanes
from kvwatch.canary.lanes import Lane
from kvwatch.engines.model import DECODE, PREFILL, UNIFIED

# Long enough for an agent that stands earlier to have seen a new engine, and to have said so.
_PATIENCE_S = 30.0


@dataclass(frozen=True)
class Share:
    lanes: list[Lane]
    holds_claim: bool = False
    # How many nodes' budgets pay for these lanes.
    nodes: float = 1.0


def targets_of(lane: Lane) -> list[tuple[str, ...]]:
    """The names of each thing that the lane is sure to pass."""
    if lane.pinned:
        return [names_of(node.engine) for node in lane.nodes]
    return [(endpoint_name(lane.name),)]


class Division:
    def __init__(
        self, fleet: Fleet, node_id: str, targets: Targets, clock: Callable[[], float]
    ) -> None:
        self._fleet = fleet
        self._node_id = node_id
        self._targets = targets
        self._clock = clock
        # Model -> lane -> since when nobody has been seen to probe it.
        self._free_since: dict[str, dict[str, float]] = {}

    def share(self, model: str, planned: Sequence[Lane]) -> Share:
        """An agent that is cut off has none, as others may have taken its lanes over."""
        waiting = self._free_since.pop(model, {})
        if self._fleet.problem or not planned:
            return Share([])
        is_removed, now = self._targets.is_removed(model), self._clock()
        holds_claim = not is_removed and self._claim(model)
        place, left = (not holds_claim, is_removed, self._node_id), self.left_to_the_holder(model)
        taken = {n.engine.instance for lane in planned for n in lane.nodes if n.engine.name in left}
        members, probers = list(self._members()), collections.Counter[str]()
        for member in members:
            if member.canary and (duty := member.canary.models.get(model)):
                names = {name for target in duty.targets for name in target.names}
                if (not duty.holds_claim, _is_removed(member, model), member.id) < place:
                    taken |= names
                probers.update(names)
        free = [a for a in planned if any(taken.isdisjoint(names) for names in targets_of(a))]
        since = self._free_since[model] = {a.name: waiting.get(a.name, now) for a in free}
        is_first = holds_claim or not members
        mine = [lane for lane in free if is_first or now - since[lane.name] >= _PATIENCE_S]
        # A node can be the partner in several agents' lanes, which then split its budget.
        others = max(
            (probers[n] for a in mine for names in targets_of(a) for n in names), default=0
        )
        return Share(mine, holds_claim, lanes.breadth(mine) / (1 + others))

    def left_to_the_holder(self, model: str) -> set[str]:
        """The engines of a holder that tells nothing of its rounds. It reports them itself."""
        holder = self._silent_holder(model)
        if holder is None or _is_removed(holder, model):
            return set()
        engines = [engine for engine in holder.engines if engine.model == model and engine.url]
        is_paired = {engine.role for engine in engines} >= {PREFILL, DECODE}
        return {engine.name for engine in engines if is_paired or engine.role == UNIFIED}

    def _claim(self, model: str) -> bool:
        """Without the claim, an agent that tells nothing of its rounds runs none. It may have a
        router that lists more engines than are known here, so only one with a router goes first."""
        if self._targets.config.router:
            return self._fleet.canary.claim(model, displace=bool(self._silent_holder(model)))
        return all(m.canary for m in self._members()) and self._fleet.canary.claim(model)

    def _silent_holder(self, model: str) -> Member | None:
        holder = self._fleet.canary.runner(model)
        return next((m for m in self._members() if m.name == holder and not m.canary), None)

    def _members(self) -> Iterator[Member]:
        return (peer.member for peer in self._fleet.peers() if peer.state == LIVE)


def _is_removed(member: Member, model: str) -> bool:
    return model in member.models and member.models[model].latched
