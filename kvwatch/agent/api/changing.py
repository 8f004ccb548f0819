"""The routes through which a person works the switch."""

import dataclasses
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException

from kvwatch.agent import model_names
from kvwatch.agent.api import bodies
from kvwatch.agent.api.access import Access
from kvwatch.agent.api.bodies import ModelName
from kvwatch.agent.comeback import RefusalError
from kvwatch.agent.credentials import Credential
from kvwatch.agent.history import Event
from kvwatch.agent.identity import new_id
from kvwatch.agent.process.urgency import urgent
from kvwatch.agent.service import Agent
from kvwatch.agent.state import MAX_SILENCES, Settings, Silence
from kvwatch.agent.storage.store import STORAGE_ERRORS
from kvwatch.agent.views import status
from kvwatch.agent.wire import changed

_PUBLISH_S = 1.0
_HELD = (
    "the disable holds in this agent's memory, but its engines may go on serving and a restart may"
    " lose it, until its storage works again"
)


def routes(agent: Agent, access: Access) -> APIRouter:
    router = APIRouter(prefix="/v1")
    admin, disabler = Depends(access.admin), Depends(access.disabler)

    def known(model: str) -> str:
        if model not in (models := agent.models()):
            near = model_names.near(model, models)
            hint = f"; did you mean {model_names.listed(near)}?" if near else ""
            raise HTTPException(404, f"this agent knows no model {model!r}{hint}")
        return model

    def refuse_near_match(model: str, outcome: str) -> None:
        if near := model_names.near(model, model_names.served(agent)):
            meant = f"did you mean {model_names.listed(near)}?"
            raise RefusalError(f"nothing known serves {model!r}; {meant} {outcome}")

    def not_a_slip(model: str) -> str:
        """A mistyped name that was once latched is known, but silencing it would do nothing."""
        refuse_near_match(known(model), "Nothing was changed")
        return model

    @router.post("/models/{model:path}/disable")
    def disable(
        model: ModelName, change: bodies.Disable, who: Annotated[Credential, disabler]
    ) -> dict[str, Any]:
        if not change.force:
            with urgent():
                refuse_near_match(model, "Nothing was disabled. To latch this very name, force it")
        try:
            is_new = agent.switch.disable(model, change.actor(who), change.reason)
        except STORAGE_ERRORS as error:
            raise HTTPException(507, f"{_HELD}: {error}") from error
        deadline = time.monotonic() + _PUBLISH_S
        while not (
            agent.fleet.has_published(model) or agent.fleet.problem or time.monotonic() > deadline
        ):
            time.sleep(0.01)
        with urgent():
            answer = status.describe_model(agent, model) | {"changed": is_new, "warnings": []}
            is_served = model in model_names.served(agent)
        if not is_served:
            answer["warnings"] = [
                f"nothing known serves {model}; see the names in `kvwatch status`"
            ]
        return answer

    @router.post("/models/{model:path}/enable")
    def enable(
        model: ModelName, change: bodies.Enable, who: Annotated[Credential, admin]
    ) -> dict[str, Any]:
        result = agent.comeback.enable(
            known(model), change.actor(who), change.reason, forced=change.force, seen=change.seen
        )
        return status.describe_model(agent, model) | dataclasses.asdict(result)

    @router.post("/mode")
    def set_mode(change: bodies.SetMode, who: Annotated[Credential, admin]) -> dict[str, Any]:
        agent.set_mode(change.mode, change.actor(who))
        return {"mode": change.mode.value, "warnings": agent.switch.unstored()}

    @router.post("/silences")
    def silence(change: bodies.Silence, who: Annotated[Credential, admin]) -> dict[str, Any]:
        nodes = {agent.node.name, *(peer.member.name for peer in agent.fleet.peers())}
        if change.node not in (None, *nodes):
            raise HTTPException(404, f"this agent knows no node {change.node!r}")
        if len(agent.pager.silences()) >= MAX_SILENCES:
            raise RefusalError(f"the limit of {MAX_SILENCES} silences is reached")
        key, now = new_id(), agent.clock()
        new = Silence(
            model=change.model and not_a_slip(change.model),
            problem=change.problem,
            node=change.node,
            since=now,
            until=now + change.seconds,
            by=change.actor(who),
            reason=change.reason,
        )
        agent.switch.merge_settings(Settings(silences={key: new}))
        return {"id": key, **new.model_dump(), "warnings": agent.switch.unstored()}

    @router.post("/silences/{key}/end")
    def end_silence(
        key: ModelName, change: bodies.Change, who: Annotated[Credential, admin]
    ) -> dict[str, Any]:
        if (active := agent.pager.silences().get(key)) is None:
            raise HTTPException(404, f"no silence {key!r} is in force")
        ended = changed(active, until=agent.clock(), ended_by=change.actor(who))
        agent.switch.merge_settings(Settings(silences={key: ended}))
        return {"id": key, **ended.model_dump(), "warnings": agent.switch.unstored()}

    @router.post("/drill")
    def drill(change: bodies.Drill, who: Annotated[Credential, admin]) -> dict[str, Any]:
        served = sorted(model_names.served(agent)) or agent.models()
        models = [not_a_slip(change.model)] if change.model else served
        if not models:
            raise HTTPException(422, "this agent knows no model yet")
        if len(models) > 1:
            raise HTTPException(422, f"model: name one of the {len(models)} that this agent knows")
        if change.wait_s and not agent.config.pagerduty.routing_key:
            raise RefusalError("no routing key is set, so no responder can answer")
        return agent.drills.run(models[0], change.actor(who), change.severity, change.wait_s)

    @router.post("/reload")
    def reload(change: bodies.Change, who: Annotated[Credential, admin]) -> dict[str, bool]:
        agent.reload()
        agent.record(Event(agent.clock(), "reload", None, agent.node.name, change.actor(who), ""))
        return {"reloaded": True}

    return router
