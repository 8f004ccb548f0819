"""Wrote the folder `4fe1527` beside it. It runs on that commit's code, and on no other.

cd CHECKOUT_OF_4fe1527 && PYTHONPATH=. .venv/bin/python PATH/write_4fe1527.py
"""

import json
import os
import shutil
import socket
import tempfile
from pathlib import Path

import httpx
from kvwatch.agent.clocks import Clocks
from kvwatch.agent.paging.sender import DeliveryError
from kvwatch.agent.service import Agent
from kvwatch.agent.state import Settings, Silence
from kvwatch.agent.views import status

from kvwatch.agent.actions.router import Router
from kvwatch.agent.config import Config
from kvwatch.agent.fleet import shared
from kvwatch.canary.model import Round, Verdict
from kvwatch.core import records
from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.core.folder import Folder
from kvwatch.core.reports import Shutdown
from tests.spec.etcd import Link, Server
from tests.unit.agent.node import WallClock, rank, tick
from tests.unit.agent.site import HOOK, Pages, Site
from tests.unit.samples import finding
from tests.unit.servers import ROUTER

TARGET = Path(__file__).with_name("4fe1527")
NOW = 1_798_000_000.0
os.environ |= {"ROUTING_KEY": "0123456789abcdef" * 2, "KVWATCH_CANARY_KEY": "a fixture's key " * 3}
socket.gethostname = lambda: "node-1"
Router.sleep = lambda *_: None
etcd, site, clock, pages = Server(), Site(), WallClock(NOW), Pages()


def start(name, root):
    link = Link(etcd)
    link.is_up, shared.Etcd = True, lambda _config: link
    settings = {
        "deployment": "production",
        "router": ROUTER,
        "fleet": {"endpoints": ["http://127.0.0.1:9"]},
        "pagerduty": {"url": "https://127.0.0.1:9", "routing_key": {"env": "ROUTING_KEY"}},
        "switch": {
            "webhooks": [{"name": "gateway", "url": HOOK, "secret": {"env": "ROUTING_KEY"}}]
        },
    }
    agent = Agent(
        Config(node=name, **settings),
        Folder(root / name),
        site.client(),
        transport=httpx.MockTransport(site.handle),
        clocks=Clocks(clock, lambda: clock.now),
    )
    agent.actions.spawn, agent.sender.enqueue = lambda work: work(), pages
    agent.fleet.ask = lambda *_: shared.Answers()
    agent.canary._canary.run = lambda model, *_, **__: Round(model, verdict=Verdict.CLEAN)
    return agent


def settle(*agents):
    for _ in range(3):
        for agent in agents:
            agent.fleet.follow()
            agent.fleet.announce(agent.member())
            agent.fleet.publish()
            agent.lookout.step()
            tick(agent, 1)


def report(agent, kind=Kind.UNWRITTEN_PAGES, **fields):
    agent.report(finding(kind, time=clock(), **fields))


with tempfile.TemporaryDirectory() as scratch:
    one, two = agents = [start(name, Path(scratch)) for name in ("node-1", "node-2")]
    hooks = rank(one.folder, model="corrupt", engine="node-1:30002")
    rank(one.folder, model="stopped", engine="node-1:30003")
    one.folder.shutdown("node-1:30003").write_bytes(records.encode(Shutdown("node-1:30003", 2e9)))
    settle(*agents)
    one.run_canary()
    one.set_mode(Mode.BLOCK, "admin")
    report(one, model="mended")
    settle(*agents)
    two.comeback.enable("mended", "admin", "the pool was raised", forced=True)
    settle(*agents)
    report(one, model="serving", blocked=True)
    for prompt in "abc":
        report(one, Kind.CHECKSUM_MISMATCH, model="corrupt", prompt_key=prompt)
    two.switch.disable("модель/by-hand", "admin", "a customer's report")
    week = {"since": clock(), "until": clock() + 7 * 86_400, "by": "admin", "reason": "new racks"}
    silence = Silence(model=None, problem="blind", node="node-2", **week)
    one.switch.merge_settings(Settings(silences={"0123456789ab": silence}))
    settle(*agents)
    pages.error = DeliveryError("no route")
    report(one, request_id="reader", previous_owner="owner", counts={"reserved_tokens": 1503})
    settle(*agents)
    one.prune()
    hooks.report(Kind.FOREIGN_PAGE, "found while the agent was down", request_id="waiting")
    hooks.report(Kind.DOUBLE_FREE, "found after it")
    hooks.flush()

    shown = status.describe(one)
    kept = ("name", "state", "latch", "nodes_out", "workers_out", "last_enable")
    read = {
        "time": clock(),
        "findings": one.store.findings(100),
        "models": [{key: model[key] for key in kept} for model in shown["models"]],
        **{key: shown[key] for key in ("mode", "incidents", "events", "silences", "paging")},
        "open_in_pagerduty": sorted(pages.open),
    }
    one.close()
    shutil.rmtree(TARGET, ignore_errors=True)
    unkept = shutil.ignore_patterns("*-token", "lock", ".*")
    shutil.copytree(one.folder.root, TARGET / "folder", ignore=unkept)
    keys = {key: entry.value.decode() for key, entry in etcd.entries().items()}
    for name, content in {"etcd": keys, "as-it-read-them": read}.items():
        (TARGET / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
