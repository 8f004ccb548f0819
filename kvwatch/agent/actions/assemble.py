"""Makes the actions that the settings ask for. A new kind of action is registered here."""

import functools
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

import httpx
from pydantic import BaseModel

from kvwatch.agent.actions.base import Action
from kvwatch.agent.actions.command import Command
from kvwatch.agent.actions.engines import EngineLatch
from kvwatch.agent.actions.fleet import FleetLatch
from kvwatch.agent.actions.load_balancer import LoadBalancer
from kvwatch.agent.actions.router import Router
from kvwatch.agent.actions.router_api import RouterApi
from kvwatch.agent.actions.router_engines import Engines
from kvwatch.agent.actions.webhook import Webhook
from kvwatch.agent.settings.values import Secret, revealed
from kvwatch.survey import live
from kvwatch.survey.addresses import is_on_own_host

if TYPE_CHECKING:
    from kvwatch.agent.service import Agent


def actions(agent: "Agent") -> Iterator[Action]:
    config, switch = agent.config, agent.config.switch
    here = (config.deployment, agent.node)
    yield EngineLatch(agent)
    yield LoadBalancer(
        *here,
        agent.readiness_checks,
        lambda model: switch.load_balancer and bool(agent.local.names(model)),
    )
    if agent.fleet.is_shared:
        yield FleetLatch(*here, agent.fleet)
    routers = list(
        dict.fromkeys(filter(None, [config.router] if switch.routers is None else switch.routers))
    )
    key = revealed(switch.router_key or config.api_key)
    describe = functools.partial(live.describe, agent.client)
    engines = Engines(agent.lookout, describe, agent.clocks.steady)
    for url in routers:
        yield Router(
            _router_name(url, routers),
            *here,
            RouterApi(url, agent.http, key, revealed(config.api_key)),
            agent.switch,
            engines,
            agent.clocks.earliest,
            host=socket.gethostname() if agent.fleet.is_shared and is_on_own_host(url) else None,
            may_be_a_proxy=switch.routers is None,
            has_own_actions=bool(switch.webhooks or switch.commands),
        )
    for webhook in switch.webhooks:
        yield Webhook(*here, webhook, agent.transport)
    for command in switch.commands:
        yield Command(*here, command, frozenset(_secret_variables(config)))


def _router_name(url: str, routers: list[str]) -> str:
    if len(routers) == 1:
        return "router"
    hosts = [httpx.URL(router).netloc.decode()[:100] for router in routers]
    host = hosts[routers.index(url)]
    return f"router:{host if hosts.count(host) == 1 else url}"


def _secret_variables(setting: object) -> Iterator[str]:
    if isinstance(setting, Secret):
        yield setting.env or ""
    elif isinstance(setting, BaseModel | list):
        for inner in setting if isinstance(setting, list) else dict(setting).values():
            yield from _secret_variables(inner)
