"""The engines of a latched model that are not seen to refuse, and that nothing has taken out."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvwatch.agent.actions.base import CONFIRMED, OUT, SKIPPED, Job
from kvwatch.agent.config.schema import LiveConfig
from kvwatch.agent.inventory.inventory import Inventory, Watched
from kvwatch.agent.inventory.ranks import LIVE, RankStatus
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.state import ModelState, Trip


@dataclass(frozen=True)
class Holdout:
    engine: str
    # How many of its ranks say that they serve. With none, nobody knows whether it does.
    serving_ranks: int
    why: str


@dataclass(frozen=True)
class Holdouts:
    config: LiveConfig
    node_id: str
    inventory: Inventory
    clocks: Clocks

    def find(
        self, state: ModelState, engines: Sequence[Watched], jobs: Sequence[Job]
    ) -> list[Holdout]:
        """`engines` and `jobs` are the model's. Another agent answers for its own."""
        if (holding := state.holding(self.node_id)) is None:
            return []
        trip, found = holding[1], []
        confirmed = {job.action for job in jobs if (job.goal, job.state) == (OUT, CONFIRMED)}
        is_cut_off = confirmed & self._cutting_actions()
        off_the_routers = _off_the_routers(state, jobs)
        for engine in engines:
            if trip.scope == "node" and not (engine.ranks or engine.engine in trip.engines):
                continue
            # A rank that hears the latch and serves on is at fault, whatever is in front of it.
            if serving := [r for r in engine.ranks if r.state == LIVE and not r.report.disabled]:
                numbers = ", ".join(str(rank.report.facts.rank) for rank in serving)
                found.append(Holdout(engine.engine, len(serving), f"rank {numbers} still serving"))
                continue
            known = engine.surveyed
            names = {engine.engine, *([known.source, *known.also_at] if known else [])}
            is_out = is_cut_off or names & off_the_routers
            if not is_out and (holdout := self._unless_refusing(trip, engine)):
                found.append(holdout)
        if trip.scope == "model" and not is_cut_off:
            strangers = self.inventory.strangers().items()
            found += [
                Holdout(url, 0, f"it cannot be read, and may have this model: {why}")
                for url, why in strangers
                if url not in off_the_routers
            ]
        return found

    def foresee(self, engines: Sequence[Watched]) -> list[str]:
        """The engines that would hold out for certain, were the model latched now."""
        if self._cutting_actions() or self.config.current.routers():
            return []
        return [e.engine for e in engines if e.surveyed and not (e.ranks or e.keeper or e.reports)]

    def _unless_refusing(self, trip: Trip, engine: Watched) -> Holdout | None:
        answers = engine.surveyed.reports if engine.surveyed else ()
        if answers and all(report.disabled for report in answers):
            return None
        if engine.ranks:
            if all(rank.state == LIVE or self._refused_last(trip, rank) for rank in engine.ranks):
                return None
        elif engine.keeper or not engine.surveyed:
            return None
        if engine.out_of_sight:
            return Holdout(engine.engine, 0, engine.out_of_sight)
        if answers:
            serving = sum(not report.disabled for report in answers)
            return Holdout(engine.engine, serving, "the latch has not reached its hooks")
        return Holdout(engine.engine, 0, "it has no hooks")

    def _refused_last(self, trip: Trip, rank: RankStatus) -> bool:
        """What a silent rank said of an earlier outage does not count."""
        silent_s = self.clocks.awake() - rank.last_heard
        return rank.report.disabled and silent_s <= self.clocks.wall() - trip.since

    def _cutting_actions(self) -> set[str]:
        """The names of those that the operator has set up to stop all of a model's traffic.

        Anyone can ask for /readyz, so a load balancer counts only if the settings expect one.
        """
        switch = self.config.current.switch
        names = {action.name for action in (*switch.webhooks, *switch.commands)}
        return names | {"load_balancer"} if switch.load_balancer else names


def _is_a_router(action: str) -> bool:
    return action.partition(":")[0] == "router"


def _off_the_routers(state: ModelState, jobs: Sequence[Job]) -> set[str]:
    """The names and addresses of removed workers, once no router is in doubt."""
    routers = [job for job in jobs if _is_a_router(job.action)]
    if not routers or any(job.state not in (CONFIRMED, SKIPPED) for job in routers):
        return set()
    out = [worker for worker in state.workers.values() if worker.out]
    return {name for worker in out for name in (worker.url, worker.engine) if name}
