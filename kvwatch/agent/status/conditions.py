"""A model's condition, and the words that go on from its name to say it."""

from collections.abc import Collection
from enum import Enum

from kvwatch.agent.actions import engines as engine_latch
from kvwatch.agent.actions import fleet as fleet_latch
from kvwatch.agent.actions.base import FAILED, PENDING
from kvwatch.agent.actions.holdouts import Holdout
from kvwatch.agent.actions.jobs import OUT, Job
from kvwatch.agent.inventory.watched import Watched
from kvwatch.agent.model.policy import LEAK
from kvwatch.engines.protection import Level, Protection, Watch


class Condition(str, Enum):
    """Gravest first. The first that applies is the model's."""

    LEAKING = "leaking"
    PARTLY_DISABLED = "partly_disabled"
    DISABLED = "disabled"
    REFUSED = "refused"
    UNWATCHED = "unwatched"
    PARTLY_WATCHED = "partly_watched"
    NOT_SERVING = "not_serving"
    TROUBLED = "troubled"
    UNPROVEN = "unproven"
    OBSERVED = "observed"
    SERVING = "serving"


REFUSED = Condition.REFUSED, "is refused until this node reaches etcd"


def without_a_latch(
    engines: list[Watched], cover: Protection, problems: Collection[str], *, has_engine_out: bool
) -> tuple[Condition, str]:
    is_heard = any(not engine.out_of_sight for engine in engines)
    if LEAK in problems:
        now = "still serving" if is_heard else "not disabled"
        return Condition.LEAKING, f"had a leak and is {now}"
    if not engines:
        return Condition.NOT_SERVING, "is not serving: no running engine of it is known"
    if not is_heard:
        return Condition.UNWATCHED, "is out of sight: it is down, or serving unwatched"
    if cover.watch is Watch.UNWATCHED:
        return Condition.UNWATCHED, "is serving, but not watched"
    if cover.watch is Watch.PARTLY_WATCHED:
        return Condition.PARTLY_WATCHED, "is serving, but only partly watched"
    if problems or has_engine_out:
        return Condition.TROUBLED, "is serving, with an open problem"
    if cover.watch is Watch.UNPROVEN:
        return Condition.UNPROVEN, "is serving, but not yet seen to be watched"
    if any(found.level is Level.REPORTED for found in cover.faults.values()):
        return Condition.OBSERVED, "is serving and watched, but faults are only reported"
    return Condition.SERVING, "is serving and watched"


def of_a_latch(
    scope: str, serving: list[Holdout], late_nodes: list[str], jobs: list[Job]
) -> tuple[Condition, str]:
    ranks = sum(holdout.serving_ranks for holdout in serving)
    engines = sum(not holdout.serving_ranks for holdout in serving)
    # The counts say more than these two actions would.
    told = (engine_latch.NAME, fleet_latch.NAME if late_nodes else None)
    open_actions = [
        job.action
        for job in jobs
        if job.goal == OUT and job.state in (PENDING, FAILED) and job.action not in told
    ]
    doubts = [
        _counted(ranks, "rank still serves", "ranks still serve"),
        _counted(engines, "engine may still serve", "engines may still serve"),
        _counted(len(late_nodes), "node has not confirmed", "nodes have not confirmed"),
        *(f"the action {action} is not confirmed" for action in open_actions),
    ]
    disabled = "is disabled" if scope == "model" else "is disabled on this node"
    if any(doubts):
        return Condition.PARTLY_DISABLED, f"{disabled}, but {' and '.join(filter(None, doubts))}"
    return Condition.DISABLED, disabled


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}" if count else ""
