"""Which engines are this node's own, and whether an enable has verified them."""

from collections.abc import Iterable

from kvwatch.agent.inventory.inventory import Inventory
from kvwatch.agent.inventory.ranks import LIVE
from kvwatch.agent.model.state import Enable
from kvwatch.agent.storage.database import Database
from kvwatch.core.control import Mode
from kvwatch.engines.model import Engine


class LocalEngines:
    def __init__(self, inventory: Inventory, db: Database) -> None:
        # The names and instances of this node's engines when the agent last ran.
        self._earlier = {name: hold.instance for name, hold in db.engine_holds().items()}
        self._ranks = inventory.ranks
        self._discovery = inventory.discovery
        self._inventory = inventory

    def names(self, model: str) -> list[str]:
        facts = (rank.report.facts for rank in self._ranks.all())
        hooked = {known.engine for known in facts if known.model == model}
        return sorted(hooked | {engine.name for engine in self._hookless(model)})

    def modes(self) -> dict[str, Mode]:
        models = {report.facts.model for report in self._ranks.live()}
        return {model: self._inventory.mode_of(model) for model in models}

    def are_verified(self, model: str, enable: Enable) -> bool:
        """All of them, because a node has one latch for a model."""
        if enable.forced:
            return True
        # Only an engine's first rank has its HTTP server, through which it is verified.
        fronts = [
            rank
            for rank in self._ranks.all()
            if (rank.report.facts.model, rank.report.facts.rank) == (model, 0)
        ]
        # One that is down may come back unmended, unless another has taken its place.
        fronts = [rank for rank in fronts if rank.state == LIVE] or fronts
        known = [{rank.report.facts.engine} for rank in fronts]
        known += [{engine.name, engine.instance} for engine in self._hookless(model)]
        known += [] if known else self._unsurveyed()
        admitted = {name for engine in enable.admitted for name in (engine.name, engine.instance)}
        return all(names & admitted for names in known)

    def _unsurveyed(self) -> list[set[str]]:
        """Until the first survey, any engine without hooks that was here may be the model's."""
        if self._discovery.latest is not None:
            return []
        hooked = {rank.report.facts.engine for rank in self._ranks.all()}
        names = {n for pair in self._earlier.items() if pair[0] not in hooked for n in pair}
        return [names] if names else []

    def _hookless(self, model: str) -> list[Engine]:
        def own(engines: Iterable[Engine]) -> list[Engine]:
            return [e for e in engines if e.model == model and not e.reports and e.is_local]

        return own(self._discovery.survey.engines) or own(self._inventory.gone_quiet())
