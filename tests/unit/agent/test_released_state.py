"""What a released agent stored opens whole. tests/released has the files, and what wrote them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvwatch.agent.fleet import etcd_fleet
from kvwatch.agent.fleet.base import Answers
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.status import document
from kvwatch.canary import keys
from kvwatch.core.control import Mode
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher, ModelControl
from kvwatch.engine_hooks.runtime.reporter import Reporter
from tests.unit.agent.fleet import Etcd, Link
from tests.unit.agent.node import force, latched, stored, tick
from tests.unit.agent.site import HOOK
from tests.unit.samples import MODEL
from tests.unit.servers import ENGINES, ROUTER

RELEASES = sorted(Path(__file__).parents[2].glob("released/*/folder"))
EVERYWHERE = {MODEL, "модель/by-hand"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def release(request):
    def load(name):
        return json.loads((request.param.parent / name).read_text())

    return SimpleNamespace(
        folder=request.param, etcd=load("etcd.json"), read=load("as-it-read-them.json")
    )


@pytest.fixture
def upgrade(start, site, release, wall_clock, monkeypatch):
    """Starts an agent as the release's was set up, at the time that it stopped."""
    etcd = Etcd()
    for key, value in release.etcd.items():
        etcd.write(key, value.encode())
    monkeypatch.setattr(etcd_fleet, "Etcd", lambda _config: Link(etcd))
    monkeypatch.setattr("socket.gethostname", lambda: "node-1")
    site.workers.clear()
    wall_clock.now = release.read["time"]

    def upgrade():
        gateway = {"name": "gateway", "url": HOOK, "secret": {"env": "ROUTING_KEY"}}
        agent = start(
            site,
            deployment="production",
            router=ROUTER,
            fleet={"endpoints": ["http://127.0.0.1:9"]},
            switch={"webhooks": [gateway]},
        )
        agent.fleet.ask = lambda *_: Answers()
        return agent

    return upgrade


@pytest.fixture
def old_folder(folder, release):
    shutil.copytree(release.folder, folder.root, dirs_exist_ok=True)
    return folder


def holds(new, old):
    """Whether `new` has all that `old` has. Records may gain fields."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(k in new and holds(new[k], old[k]) for k in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def join(agent):
    agent.follow_fleet()
    agent.fleet.announce(agent.member.describe())
    agent.fleet.publish()


def test_a_release_is_kept():
    assert "4fe1527" in [path.parent.name for path in RELEASES]


def test_the_database_reads_as_it_did(old_folder, upgrade, release):
    agent, read = upgrade(), release.read
    agent.monitor.step()
    join(agent)
    shown = json.loads(json.dumps(document.describe(*agent.reader.in_full())))
    models = {model["name"]: model for model in shown["models"]}
    last = read["findings"][0]["sequence"]

    assert holds(agent.db.findings(100, before=last + 1), read["findings"])
    assert holds(shown["incidents"][-len(read["incidents"]) :], read["incidents"])
    for key in ("mode", "events", "silences"):
        assert holds(shown[key], read[key]), key
    for model in read["models"]:
        if model["latch"] or model["last_enable"]:
            assert holds(models[model["name"]], model)
    assert set(shown["paging"]["open"]) >= set(read["paging"]["open"])


def test_the_agent_takes_up_where_the_release_stopped(old_folder, upgrade, release, pages, site):
    pages.open = dict.fromkeys(release.read["open_in_pagerduty"])
    key = keys.find(old_folder)
    agent = upgrade()
    join(agent)

    tick(agent)

    assert latched(old_folder) == {*EVERYWHERE, "corrupt"}
    assert {found["detail"] for found in stored(agent)} >= {
        "found while the agent was down",
        "found after it",
    }
    assert [found["detail"] for found in stored(agent) if found["kind"] == "blind"] == []
    assert {key for key in release.read["paging"]["open"] if "-leak-" in key} <= set(pages.open)
    assert {
        (r.report.facts.model, r.state == "stopped") for r in agent.reader.inventory.ranks.all()
    } >= {("corrupt", False)}
    assert keys.find(old_folder) == key

    force(agent)
    tick(agent)

    assert site.listed() == set(ENGINES.values())
    assert json.loads(site.notices[-1].content)["event"] == "enable"
    assert release.read["paging"]["waiting"][0]["key"] not in pages.open


def test_the_canarys_timetable_is_kept(old_folder, upgrade):
    saved = json.loads((old_folder.private / "canary.json").read_text())

    timetable = upgrade().canary.timetables[MODEL]

    assert timetable.lanes.keys() == saved["timetables"][MODEL]["lanes"].keys() != set()


def test_the_control_file_alone_latches_engines_and_agent(old_folder, upgrade):
    watcher = ControlWatcher(old_folder, MODEL, Mode.OBSERVE, Reporter(old_folder, Mode.OBSERVE))
    watcher.refresh()
    shutil.rmtree(old_folder.private)

    agent = upgrade()

    assert watcher.control == ModelControl(Mode.BLOCK, disabled=True)
    assert (agent.reader.inventory.mode_of(), latched(old_folder)) == (
        Mode.BLOCK,
        {*EVERYWHERE, "corrupt"},
    )


def test_etcd_alone_gives_a_new_node_the_fleets_state(folder, upgrade, release):
    agent = upgrade()

    join(agent)

    assert (latched(folder), agent.reader.inventory.mode_of()) == (EVERYWHERE, Mode.BLOCK)
    assert list(agent.reader.alerts.silences()) == [release.read["silences"][0]["id"]]
    assert sorted(peer.member.name for peer in agent.fleet.peers()) == ["node-1", "node-2"]
    for key, value in release.etcd.items():
        if "/models/" in key:
            own = agent.switch.state.model(ModelState.decode(value.encode()).name)
            assert holds(json.loads(own.encode()), json.loads(value))
