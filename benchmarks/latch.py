"""How long a leak's latch, `/readyz` and `disable` take while the agent is busy.

Each load is put on a real `kvwatch run`: once beside 8 ranks, and ten times as large beside 80.
A latch is timed from the finding's arrival in the spool until the control file has it. Each call
is on a new connection. The slowest of a row's tries is what must meet the target.
"""

import argparse
import contextlib
import http.client
import json
import ssl
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks import loads
from kvwatch.core.findings import Kind
from kvwatch.core.folder_watch import FolderWatch
from tests.services.certificates import Certificates
from tests.services.nodes import Node

LATCH_S, READYZ_S, START_RATIO = 0.2, 0.1, 2.0
# Between two tries `/readyz` is called so often, with a pause before each.
CHECKS, PAUSE_S = 6, 0.05
PATIENCE_S, LONGEST_LOAD_S = 120, 900
# What it is, the load, its size, and whether the agent speaks TLS.
LOADS = [
    ("stalled callers, with 1,024 descriptors", loads.stalled_callers, 1_100, False),
    ("stalled callers, over TLS", loads.stalled_callers, 1_100, True),
    ("warnings in the spool", loads.backlog(Kind.UNSAFE_RELEASE), 10_000, False),
    ("leaks in the spool", loads.backlog(Kind.UNWRITTEN_PAGES), 10_000, False),
    ("corrupt handoffs in the spool", loads.backlog(Kind.CHECKSUM_MISMATCH), 10_000, False),
    ("crashed pods of 8 ranks", loads.crashed_pods, 500, False),
    ("scrapes at once", loads.scrapes, 100, False),
    ("leaking models", loads.leaking_models, 1_000, False),
    ("engines that answer without end", loads.endless_engines, 2, False),
    ("findings in a report", loads.long_report, 100_000, False),
]


class TimedNode(Node):
    start_s = tls = None

    def start(self):
        began = time.monotonic()
        self.launch()
        while time.monotonic() - began < PATIENCE_S:
            with contextlib.suppress(ConnectionError):
                self.call("GET", "/healthz", 200)
                self.start_s = time.monotonic() - began
                return
            time.sleep(0.01)
        self.process.check()
        raise TimeoutError("the agent did not answer")

    def call(self, method, path, expected, **body):
        """Returns how long it took."""
        address, headers = urlsplit(self.url).netloc, {}
        if body:
            headers = self.bearer() | {"Content-Type": "application/json"}
        began = time.monotonic()
        if self.tls:
            connection = http.client.HTTPSConnection(address, timeout=PATIENCE_S, context=self.tls)
        else:
            connection = http.client.HTTPConnection(address, timeout=PATIENCE_S)
        with contextlib.closing(connection):
            connection.request(method, path, json.dumps(body).encode() if body else None, headers)
            answer = connection.getresponse()
            content = answer.read()
        if answer.status != expected:
            raise RuntimeError(f"{path} answered {answer.status}: {content[:200]}")
        return time.monotonic() - began

    def time_a_latch(self, model, watch):
        self.find(model)
        began = time.monotonic()
        while f'"{model}"'.encode() not in self.folder.control.read_bytes():
            if time.monotonic() - began > PATIENCE_S:
                break
            watch.wait()
        return time.monotonic() - began


@dataclass
class Times:
    start_s: float
    idle_start_s: float
    latch: list[float] = field(default_factory=list)
    readyz: list[float] = field(default_factory=list)
    disable: list[float] = field(default_factory=list)
    mode: list[float] = field(default_factory=list)


@contextlib.contextmanager
def fresh_node(engines, has_tls=False):
    with tempfile.TemporaryDirectory() as parent:
        node = TimedNode(Path(parent), "agent", mode="enforce")
        if has_tls:
            certificates = Certificates(Path(parent) / "tls")
            node.configure(
                tls={"cert_file": certificates.cert_file, "key_file": certificates.key_file}
            )
            node.url = node.url.replace("http", "https")
            node.tls = ssl.create_default_context(cafile=certificates.ca_file)
        with loads.beside(loads.live_ranks, node.folder, engines):
            try:
                yield node
            finally:
                if hasattr(node, "process"):
                    node.process.kill()


def measure(load, size, engines, has_tls):
    with fresh_node(engines, has_tls) as idle:
        idle.start()
    with fresh_node(engines, has_tls) as node, load(node, size) as goes_on:
        times, watch = Times(node.start_s, idle.start_s), FolderWatch(node.folder.root)
        deadline = time.monotonic() + LONGEST_LOAD_S
        while goes_on(turn := len(times.latch)):
            if time.monotonic() > deadline:
                raise TimeoutError("the agent did not get through its load")
            times.latch.append(node.time_a_latch(f"new-{turn}", watch))
            times.readyz.append(node.call("GET", f"/readyz/new-{turn}", 503))
            times.disable.append(
                node.call("POST", f"/v1/models/by-hand-{turn}/disable", 200, reason="a benchmark")
            )
            if turn == 1:
                for mode in ("block", "enforce"):
                    times.mode.append(node.call("POST", "/v1/mode", 200, mode=mode))
            for _ in range(CHECKS):
                time.sleep(PAUSE_S)
                times.readyz.append(node.call("GET", "/readyz/serving-0", 200))
        if not times.mode:
            raise RuntimeError("the load was over before it could be measured")
        return times


def spread(seconds):
    return f"{statistics.median(seconds) * 1e3:.0f}, {max(seconds) * 1e3:.0f}"


def show(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def show_head(*cells):
    show(*cells)
    show(*["---"] * len(cells))


def verdict(**met):
    missed = [name for name, is_met in met.items() if not is_met]
    return f"MISSED: {', '.join(missed)}" if missed else "met"


def report_memory():
    count = LOADS[-1][2]
    with fresh_node(1) as node:
        loads.store_a_long_leak(node, count)
        node.start()
        before, began = psutil.Process(node.process.pid).memory_info().rss, time.monotonic()
        report = loads.read_report(node.url).json()
        status = Path(f"/proc/{node.process.pid}/status").read_text()
    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    print(
        f"\nA report over {report['finding_count']:,} findings names {len(report['readers']):,}"
        f" readers in {time.monotonic() - began:.0f} s. The agent's memory goes from"
        f" {before / 1e6:.0f} MB to at most {peak / 1e6:.0f} MB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="WORD", help="loads with this in their name")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="the sizes")
    options = parser.parse_args()
    chosen, verdicts, starts = [load for load in LOADS if options.only in load[0]], [], []
    if not chosen:
        parser.error(f"no load has {options.only!r} in its name")

    print("In ms: the median, the slowest, and in brackets the same of the idle agent.\n")
    timed = ("Latch (200)", "`/readyz` (100)", "`disable`", "`mode`")
    show_head("Load", "Ranks", "Tries", *timed, "Targets")
    for scale in options.times:
        idle = {tls: measure(loads.nothing, 0, scale, tls) for tls in {load[3] for load in chosen}}
        for name, load, size, has_tls in chosen:
            times, label = measure(load, size * scale, scale, has_tls), f"{size * scale:,} {name}"
            verdicts.append(
                verdict(latch=max(times.latch) <= LATCH_S, readyz=max(times.readyz) <= READYZ_S)
            )
            cells = (
                f"{spread(getattr(times, what))} ({spread(getattr(idle[has_tls], what))})"
                for what in ("latch", "readyz", "disable", "mode")
            )
            ranks = scale * loads.RANKS_OF_AN_ENGINE
            show(label, str(ranks), str(len(times.latch)), *cells, verdicts[-1])
            if "spool" in name:
                starts.append((label, times.start_s, times.idle_start_s))

    print()
    show_head("At the start", "First answer", "Idle", f"Ratio ({START_RATIO:g})", "Target")
    for label, start_s, idle_s in starts:
        verdicts.append(verdict(start=start_s <= START_RATIO * idle_s))
        show(label, f"{start_s:.2f} s", f"{idle_s:.2f} s", f"{start_s / idle_s:.2f}", verdicts[-1])
    if LOADS[-1] in chosen:
        report_memory()
    sys.exit(any(found != "met" for found in verdicts))


if __name__ == "__main__":
    main()
