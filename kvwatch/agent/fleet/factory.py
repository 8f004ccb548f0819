"""Chooses the fleet that the settings ask for."""

from kvwatch.agent.config.sections import FleetConfig
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.fleet.etcd_fleet import EtcdFleet
from kvwatch.agent.model.node import Node
from kvwatch.agent.switch.switch import Switch


def fleet_for(switch: Switch, node: Node, config: FleetConfig | None) -> Fleet:
    if config is None:
        return Fleet(switch, node)
    if config.kubernetes is None:
        return EtcdFleet(switch, node, config)
    # Only an agent that needs the client pays for it, in memory and at its start.
    from kvwatch.agent.fleet.kubernetes.fleet import KubernetesFleet

    return KubernetesFleet(switch, node, config, config.kubernetes)
