"""The names of the models that the agent knows."""

from dataclasses import dataclass

from kvwatch.agent.alerting.outbox import Outbox
from kvwatch.agent.checks.canary.scheduler import CanaryScheduler
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.inventory.inventory import Inventory
from kvwatch.agent.model.blind import UNKNOWN_MODEL
from kvwatch.agent.model.policy import problem_class
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.findings import Kind

_OF_FINDINGS = set(map(problem_class, Kind))


@dataclass(frozen=True)
class Catalog:
    inventory: Inventory
    switch: Switch
    fleet: Fleet
    canary: CanaryScheduler
    outbox: Outbox

    def known(self) -> list[str]:
        return sorted({*self._running(), *self.switch.state.models})

    def served(self) -> set[str]:
        """Without names that were only ever latched, so that one slip vouches for no other."""
        states, peers = self.switch.state.models.values(), self.fleet.peers()
        alerts = (entry.problem for entry in self.outbox.entries())
        return {
            *self._running(),
            *(state.name for state in states if state.workers),
            *(state.name for state in states for trip in state.trips.values() if trip.finding_id),
            *(alert.model for alert in alerts if alert.model and alert.name in _OF_FINDINGS),
            *(incident.get("model") or "" for peer in peers for incident in peer.member.incidents),
        } - {"", UNKNOWN_MODEL}

    def _running(self) -> set[str]:
        return {
            *(rank.report.facts.model for rank in self.inventory.ranks.all()),
            *(engine.model for engine in self.inventory.discovery.survey.engines),
            *(engine.model for peer in self.fleet.peers() for engine in peer.member.engines),
            *self.canary.models(),
        }
