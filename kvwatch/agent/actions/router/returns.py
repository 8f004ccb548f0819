"""Judges whether removed workers stay off a router, whose discovery may put them back.

The count is in each worker's shared record, as any agent of a fleet may be the one that sees it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kvwatch.agent.actions.base import PENDING, ActionError, Outcome
from kvwatch.agent.actions.router.api import few
from kvwatch.agent.model.state import Worker
from kvwatch.agent.model.wire import changed

# Two rounds of smg's Kubernetes discovery, each with its drain.
QUIET_S = 130.0
# Returns that lie further apart are separate events, such as restarts of the router.
_RELATED_S = 900.0
_PROVIDER, _POD = "smg.ai/discovery-provider", "smg.ai/pod-uid"


def is_discovered(spec: Mapping[str, Any]) -> bool:
    return bool({_PROVIDER, _POD} & set(spec.get("labels", ())))


def remedy(specs: Sequence[Mapping[str, Any]]) -> str:
    found = [spec["labels"].get(_PROVIDER) for spec in specs if is_discovered(spec)]
    if "file" in found:
        return "take them out of the router's --discovery-file"
    if found:
        return "take the label that the router selects off their pods, or scale them to zero"
    return "take them out of the router's discovery or of whatever else adds them, or stop them"


def returned(worker: Worker, returns_before: int, now: float) -> Worker:
    """`returns_before` was the count while it was last seen gone, so no return counts twice."""
    if worker.returns > returns_before:
        return worker
    away_s = max(now - worker.time, 0)
    returns = worker.returns + 1 if away_s <= _RELATED_S else 1
    return changed(worker, returns=returns, away_s=min(away_s, _RELATED_S))


def unless_they_stay_off(
    router: str, workers: Sequence[Worker], now: float, *, are_held: bool
) -> Outcome | None:
    """Raises while they keep returning. One return may be a restart, and is only watched.

    Unless they `are_held` by a latch, they wait only for an enable.
    """

    def advice(some: Sequence[Worker]) -> str:
        stop = remedy([worker.spec for worker in some])
        return stop if are_held else f"run `kvwatch enable` to verify them, or {stop}"

    back = [w for w in workers if w.returns and now - w.time <= _RELATED_S]
    # Pods that are replaced one by one each return once, under a new address.
    goes_on = bool(back) and max(w.time for w in back) - min(w.time for w in back) > QUIET_S
    if recurring := [
        w
        for w in workers
        if w.returns
        and (w.returns > 1 or goes_on or is_discovered(w.spec))
        and now - w.time < max(QUIET_S, 2 * w.away_s)
    ]:
        raise ActionError(
            f"workers keep returning to {router}, and get requests until they are removed again."
            f" To stop it, {advice(recurring)}: {few(w.url for w in recurring)}"
        )
    if watched := [
        w for w in workers if (w.returns or is_discovered(w.spec)) and now - w.time < QUIET_S
    ]:
        why = "came back once" if any(w.returns for w in watched) else "were found by discovery"
        return Outcome(
            f"{len(watched)} workers are off {router}, but {why}, so they must stay off for"
            f" {QUIET_S:.0f} s. Meanwhile, {advice(watched)}",
            PENDING,
        )
    return None
