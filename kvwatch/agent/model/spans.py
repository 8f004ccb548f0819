"""The spans of the switch. A trace begins with a finding, a person's disable, or an enable."""

from contextlib import AbstractContextManager

from kvwatch.agent.model.policy import Decision
from kvwatch.agent.model.state import ModelState
from kvwatch.core.findings import Finding
from kvwatch.telemetry import tracing


def finding(found: Finding) -> AbstractContextManager[None]:
    """It starts when the finding was made. Request ids stay out, as a caller may choose them."""
    names = ("model", "detail", "engine", "role", "rank", "peer", "build", "blocked")
    attributes: dict[str, tracing.Value] = {name: getattr(found, name) for name in names}
    attributes |= {f"counts.{name}": count for name, count in found.counts.items()}
    if found.gpu:
        attributes |= {"gpu.uuid": found.gpu.uuid, "gpu.faults": ",".join(found.gpu.faults)}
    return tracing.cause("finding", found.id, found.time, kind=found.kind.value, **attributes)


def note_decision(decision: Decision) -> None:
    tracing.note(
        mode=decision.mode.value,
        action=decision.action.value,
        action_if_enforced=decision.action_if_enforced.value,
    )


def disable(
    model: str, scope: str, by: str, origin: str, finding_id: str | None
) -> AbstractContextManager[None]:
    if finding_id:
        return tracing.span("disable", under=finding_id, model=model, scope=scope, by=by)
    return tracing.cause("disable", origin, model=model, scope=scope, by=by)


def enabled(state: ModelState) -> None:
    if (enable := state.enable) and (key := enable_of(state)):
        with tracing.cause("enable", key, enable.began, model=state.name):
            tracing.note(by=enable.by, forced=enable.forced)


def cause_of(state: ModelState) -> str | None:
    """What the actions that take a model out belong to: its widest, then oldest trip."""
    trips = sorted(state.trips.items(), key=lambda item: (item[1].scope != "model", item[1].since))
    return next((trip.finding_id or origin for origin, trip in trips), None)


def enable_of(state: ModelState) -> str | None:
    return f"enable {state.name} {state.enable.time}" if state.enable else None
