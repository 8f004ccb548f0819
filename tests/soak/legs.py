"""One lab's share of the soak: its customers, and what the operator does to it meanwhile."""

import collections
import random
import time
from dataclasses import replace

from kvwatch.core.reports import BATCH_BOUND, DEFERRED_RELEASE, RELEASE_TIMEOUT, Gauge
from kvwatch.lab.agents import LabAgent
from kvwatch.lab.cluster import LabSpec
from kvwatch.lab.models import Model
from kvwatch.lab.process import wait_until
from kvwatch.lab.ranks import Ranks
from kvwatch.lab.speculation import Speculation
from kvwatch.lab.tiers import Tier
from tests.engine import traffic
from tests.engine.steering import SteeredLab
from tests.soak import meters
from tests.soak.crowd import Crowd
from tests.soak.results import Result

_PAIR = LabSpec(
    model=Model.TINY,
    saves_cpu=True,
    context_length=512,
    prefill_pool=1024,
    # Five long answers fill it.
    decode_pool=640,
    engine_args=("--chunked-prefill-size=128", "--log-level-http=warning"),
    decode_args=("--num-reserved-decode-tokens=4",),
    # A retry would hide a failure.
    router_args=("--disable-circuit-breaker", "--disable-retries", "--log-level=warn"),
    engine_env={
        DEFERRED_RELEASE: "1",
        RELEASE_TIMEOUT: "5",
        BATCH_BOUND: "256",
        # The scheduler then counts on short answers, and has to retract when they are long.
        "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "16",
        # For the half of a request whose other half has gone. The defaults are five minutes.
        "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "20",
        "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "20",
    },
)
_NEWEST = replace(
    _PAIR,
    sglang="1.0.1",
    page_size=16,
    decode_args=(*_PAIR.decode_args, "--disaggregation-decode-enable-radix-cache"),
)
_SINGLE = replace(_NEWEST, single_node=True)
# Decode has no prefix cache here: SGLang has none beside speculation.
_TOGETHER = replace(
    _NEWEST,
    model=Model.TINY_QWEN,
    ranks=Ranks(dp=2),
    speculation=Speculation.EAGLE3,
    tiers=(Tier.HOST, Tier.FILE, Tier.OFFLOAD),
    prefill_pool=768,
    decode_pool=896,
    # The ranks divide the chunk between them.
    engine_args=("--chunked-prefill-size=256", "--log-level-http=warning"),
    decode_args=_PAIR.decode_args,
)
# The lab, its requests, and how many clients send them.
LEGS = {
    "0.5.19": (_PAIR, 10_000, 10),
    "1.0.1": (_NEWEST, 10_000, 10),
    "single": (_SINGLE, 3_000, 10),
    # Each restart fails a request of every client.
    "together": (_TOGETHER, 10_000, 24),
}
_AGENT_CONFIG = """
canary: {interval_s: 20, long_interval_s: 120, capacity_share: 0.2}
"""
# Restarts come early, which leaves one long stretch in which to watch memory.
_RESTART_EVERY = 0.05
_RESTARTS_PER_ROLE = 2
_FLUSH_EVERY = 0.06
_GRACE_S = 0.4
_RELEASE_TIMED_OUT = "without a full drain ack"
_LONGEST_STALL_S = 120


def run(name, requests, folder, seed, progress):
    folder.mkdir(parents=True)
    spec, _, clients = LEGS[name]
    # Without it from the start, an engine's forked processes keep their metrics to themselves.
    spec = replace(spec, engine_env=spec.engine_env | {"PROMETHEUS_MULTIPROC_DIR": str(folder)})
    config = folder / "agent.yaml"
    config.write_text(_AGENT_CONFIG)
    with SteeredLab(spec, progress, folder) as lab:
        way_in = "--engine" if spec.single_node else "--router"
        with LabAgent(lab.kvwatch_dir(), "--config", str(config), way_in, lab.url()) as agent:
            agent.wait_for_ranks(mode="enforce")
            with Crowd(lab, requests, seed, clients) as crowd:
                leg = _Leg(lab, agent, crowd, requests, seed, progress)
                leg.run()
            return leg.result(name)


class _Leg:
    def __init__(self, lab, agent, crowd, requests, seed, progress):
        self._lab, self._agent, self._crowd = lab, agent, crowd
        self._requests, self._progress = requests, progress
        self._rng = random.Random(seed)
        self._counters, self._memory = meters.Counters(lab, agent), meters.Memory(lab, agent)
        self._restarts = list(lab.roles * _RESTARTS_PER_ROLE)
        self._done = collections.Counter()
        self._began = time.monotonic()

    def run(self):
        sent, moved = 0, time.monotonic()
        while not self._crowd.is_done():
            time.sleep(1)
            self._lab.check()
            self._agent.process.check()
            # A congested link now and then, so that more aborts meet a transfer under way.
            self._lab.inject(None, delay_s=self._rng.choice((0, 0, 0, 0.03)))
            share = self._crowd.sent / self._requests
            if self._restarts and share >= _RESTART_EVERY * (self._done["restarts"] + 1):
                self._restart(self._restarts.pop(0))
            elif share >= _FLUSH_EVERY * (self._done["flushes"] + 1):
                self._flush()
            elif not self._restarts:
                self._memory.sample()
            if self._crowd.sent > sent:
                sent, moved = self._crowd.sent, time.monotonic()
            assert time.monotonic() - moved < _LONGEST_STALL_S, "no request has ended for long"

    def result(self, name):
        time.sleep(3)  # for the last reports
        self._counters.read()
        status, totals = self._agent.status(), self._counters.of("total")
        rounds = meters.scrape(self._agent.url, "kvwatch_canary_rounds_total")
        checked = self._counters.of("ownership" if self._lab.spec.single_node else "handoff")
        del checked["fake"]
        log = self._lab.processes[self._lab.roles[-1]].log
        return Result(
            name=name,
            single_node=self._lab.spec.single_node,
            minutes=(time.monotonic() - self._began) / 60,
            outcomes=self._crowd.outcomes,
            answers=self._crowd.answers,
            checked=checked,
            tokens=self._crowd.tokens,
            loads=self._counters.of("host_seals") + self._counters.of("storage_seals"),
            speculates=bool(self._lab.spec.speculation),
            has_tiers=bool(self._lab.spec.tiers),
            ownership=self._counters.of("ownership"),
            retractions=totals["retractions"],
            mid_transfer_aborts=totals["mid_transfer_aborts"],
            flushes=self._done["flushes"],
            restarts=self._done["restarts"],
            rounds={s.labels["verdict"]: int(s.value) for s in rounds if s.value},
            findings=self._agent.findings(),
            sglang=self._lab.spec.sglang,
            releases_timed_out=log.read_text(errors="replace").count(_RELEASE_TIMED_OUT),
            disabled=any(model["state"] != "serving" for model in status["models"]),
            megabytes=self._memory.megabytes(),
        )

    def _restart(self, role):
        """As a rollout does: SIGTERM with requests in flight, and SIGKILL soon after."""
        self._counters.read()
        with self._crowd.held():
            self._lab.processes[role].terminate(_GRACE_S)
            self._lab.start(role)
        self._done["restarts"] += 1

    def _flush(self):
        """SGLang flushes only while idle, but 0.5.19 then overlooks its deferred releases."""

        def is_empty():
            (rank,) = (r for r in self._agent.status()["engines"] if r["role"] == "decode")
            return not rank["gauges"][Gauge.POOL_USED_TOKENS.value]

        with self._crowd.held():
            if self._lab.spec.sglang == "0.5.19":
                wait_until(is_empty, "decode's pool to empty", _LONGEST_STALL_S)
            traffic.flush_caches(self._lab, storage=False)
        self._done["flushes"] += 1
        self._progress(f"{self._crowd.sent:,} requests, {len(self._agent.findings())} findings")
