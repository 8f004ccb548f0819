"""The fleet over etcd."""

from kvwatch.agent.config.sections import FleetConfig
from kvwatch.agent.fleet.etcd_client import Etcd
from kvwatch.agent.fleet.shared_fleet import SharedFleet, root_of
from kvwatch.agent.fleet.store import StoreError
from kvwatch.agent.model.node import Node
from kvwatch.agent.switch.switch import Switch

NEARLY_FULL = 0.9
_NO_SPACE = "database space exceeded"
_MAKE_ROOM = "compact and defragment it, and disarm any alarm"


class EtcdFleet(SharedFleet):
    store_name = "etcd"

    def __init__(self, switch: Switch, node: Node, config: FleetConfig) -> None:
        self._etcd = Etcd(config)
        self._probe_key = f"{root_of(config, switch.state.deployment)}probe"
        super().__init__(switch, node, config, self._etcd)

    def check_room(self) -> None:
        """A full etcd goes on renewing leases and serving watches, and so looks healthy."""
        if self._cache.problem:
            return
        try:
            self._etcd.try_a_write(self._probe_key)
        except StoreError as error:
            if _NO_SPACE in str(error):
                self.warning = f"etcd is full, so a latch cannot spread: {_MAKE_ROOM}"
            return
        is_nearly_full = (self._etcd.used_quota() or 0) >= NEARLY_FULL
        advice = f"etcd has used over {NEARLY_FULL:.0%} of its quota: {_MAKE_ROOM}"
        self.warning = advice if is_nearly_full else None
