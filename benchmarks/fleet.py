"""From a finding to the latch, with agent processes and a real etcd or kube-apiserver.

Each node has the hooks' own reporter and latch watcher, in this process and with no engine.
"""

import argparse
import collections
import contextlib
import logging
import math
import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from kvwatch.cli import output
from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.core.folder_watch import FolderWatch
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher, ModelControl
from kvwatch.engine_hooks.runtime.reporter import Reporter
from tests.kubernetes.server import ApiServer
from tests.services.etcd import Cluster
from tests.services.nodes import Node, eventually, start_all
from tests.unit.samples import MODEL, facts

_SAME_NODE_MS, _ALL_NODES_MS = 100, 1000
# Two of the slowest of an idle agent's loops.
_IDLE_S = 60
_SETTLE_S = 3
# Where API Priority and Fairness puts a service account's requests by default.
_LEVEL = "workload-low"
_WATCHED, _SEAT_S, _SEATED = "changes sent to watches", "seconds in a seat", "requests seated"
_STORES = {"etcd": Cluster, "kubernetes": ApiServer}


class Rank(ControlWatcher):
    """Notes when its node's control file got the latch, and when the hooks saw it."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.written: float | None = None
        self.seen: float | None = None
        self.reporter = Reporter(node.folder, Mode.ENFORCE)
        self.reporter.facts = facts(engine=f"{node.name}:30001", node=node.name)
        super().__init__(node.folder, MODEL, Mode.ENFORCE, self.reporter)
        self.reporter.start()
        self.start()
        threading.Thread(target=self._watch_the_file, daemon=True).start()

    def _set(self, order: ModelControl) -> None:
        self.seen = (self.seen or time.monotonic()) if order.disabled else None
        self.reporter.disabled = order.disabled
        super()._set(order)

    def _watch_the_file(self) -> None:
        watch = FolderWatch(self.node.folder.root)
        with contextlib.suppress(FileNotFoundError):  # the benchmark is over
            while True:
                watch.wait()
                is_latched = self.node.refuses(MODEL)
                self.written = (self.written or time.monotonic()) if is_latched else None


def trial(ranks: list[Rank], hit: Rank) -> list[float]:
    """Milliseconds until it is written and seen on the node of the hit, and then on every node."""
    began = time.monotonic()
    hit.reporter.report(Kind.UNWRITTEN_PAGES, "a benchmark", blocked=True)
    eventually(lambda: all(rank.written and rank.seen for rank in ranks), "every latch")
    moments = [hit.written, hit.seen, max(r.written for r in ranks), max(r.seen for r in ranks)]
    hit.node.enable(MODEL).raise_for_status()
    eventually(lambda: not any(rank.written or rank.seen for rank in ranks), "the enable")
    return [(moment - began) * 1e3 for moment in moments]


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def idle_cost(nodes: list[Node]) -> str:
    agents = [psutil.Process(node.process.pid) for node in nodes]
    before = sum(sum(agent.cpu_times()[:2]) for agent in agents)
    time.sleep(_IDLE_S)
    share = (sum(sum(agent.cpu_times()[:2]) for agent in agents) - before) / _IDLE_S / len(agents)
    memory = max(agent.memory_info().rss for agent in agents) / 2**20
    return f"An idle agent takes {share:.1%} of a core and {memory:.0f} MiB."


def requests(server: ApiServer) -> collections.Counter[str]:
    """By its own count. It has no controller, and makes few of these kinds itself."""
    counts = collections.Counter[str]()
    for sample in server.samples("apiserver_request_total"):
        if sample.labels["resource"] in ("configmaps", "leases", "events"):
            counts[f"{sample.labels['verb']} {sample.labels['resource']}"] += sample.value
    for sample in server.samples("apiserver_watch_events_total"):
        if sample.labels["resource"] == "configmaps":
            counts[_WATCHED] += sample.value
    for name, part in ((_SEAT_S, "sum"), (_SEATED, "count")):
        for sample in server.samples(f"apiserver_flowcontrol_request_execution_seconds_{part}"):
            if sample.labels["priority_level"] == _LEVEL:
                counts[name] += sample.value
    return counts


def show_load(
    server: ApiServer, agents: int, idle: collections.Counter[str], hits: dict[str, float]
) -> None:
    """`idle` is over `_IDLE_S`, and `hits` is for one hit and its enable."""
    held_s, seated = idle.pop(_SEAT_S), idle.pop(_SEATED)
    seats = server.samples("apiserver_flowcontrol_nominal_limit_seats")
    (limit,) = (sample.value for sample in seats if sample.labels["priority_level"] == _LEVEL)
    rows = [
        [name, f"{idle[name] / _IDLE_S:.2f}", f"{idle[name] / _IDLE_S / agents:.3f}", f"{n:.1f}"]
        for name, n in sorted(hits.items())
        if name not in (_SEAT_S, _SEATED)
    ]
    output.table(["API server", "Idle, a second", "For each agent", "During one trial"], rows)
    output.say(
        f"An idle agent makes {seated / _IDLE_S / agents:.2f} requests a second. Each holds one of"
        f" {_LEVEL}'s {limit:.0f} seats for {held_s / seated * 1e3:.1f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=_STORES, default="etcd")
    parser.add_argument("--agents", type=int, default=20)
    parser.add_argument("--trials", type=int, default=200)
    options, dice = parser.parse_args(), random.Random(6)
    logging.disable(logging.WARNING)
    with contextlib.ExitStack() as stack:
        # /tmp may be in memory, where a write is durable for nothing.
        # The reporters cannot be stopped, and may write into it while it is being deleted.
        scratch = tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(scratch))
        store = stack.enter_context(_STORES[options.store](folder / "store"))
        count = (lambda: requests(store)) if isinstance(store, ApiServer) else collections.Counter
        ports, nodes = store.ports, []
        for n in range(options.agents):
            nodes.append(Node(folder, f"node{n}", fleet=store.settings(ports)))
            start_all(stack, nodes[-1])
            ports = ports[1:] + ports[:1]
        eventually(lambda: all(node.is_connected() for node in nodes), "the fleet")
        ranks, trials = [Rank(node) for node in nodes], []
        before = count()
        for _ in range(options.trials):
            time.sleep(dice.uniform(0.5, 1))
            trials.append(trial(ranks, dice.choice(ranks)))
        time.sleep(_SETTLE_S)
        after = count()
        cost = idle_cost(nodes)
        if isinstance(store, ApiServer):
            hits = {name: n / options.trials for name, n in (after - before).items()}
            show_load(store, options.agents, count() - after, hits)

    measures = {
        "same node, in the control file": _SAME_NODE_MS,
        "same node, seen by the hooks": _SAME_NODE_MS,
        "all nodes, in the control file": _ALL_NODES_MS,
        "all nodes, seen by the hooks": _ALL_NODES_MS,
    }
    rows = []
    for (name, target), values in zip(measures.items(), zip(*trials, strict=True), strict=True):
        p50, p99, most = (percentile(list(values), share) for share in (0.5, 0.99, 1))
        figures = (f"{value:.0f} ms" for value in (p50, p99, most, target))
        rows.append([name, *figures, "met" if p99 < target else "MISSED"])
    output.say(
        f"{options.agents} agents on {store.name}, {options.trials} hits, {os.cpu_count()} cores,"
        f" load average {os.getloadavg()[1]:.1f}. {cost}"
    )
    output.table(["Latch", "p50", "p99", "Most", "Target for p99", ""], rows)
    sys.exit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    main()
