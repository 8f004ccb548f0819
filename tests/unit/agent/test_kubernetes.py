"""The Kubernetes back end's own logic. A real API server is in tests/kubernetes."""

import contextlib
import dataclasses
import json
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import httpx2
import pytest
from lightkube.models.core_v1 import ObjectReference

from kvwatch.agent.config.kubernetes import KubernetesConfig
from kvwatch.agent.config.schema import Config, load
from kvwatch.agent.fleet import rpc, shared_fleet
from kvwatch.agent.fleet.base import Answers
from kvwatch.agent.fleet.cache import Cache
from kvwatch.agent.fleet.kubernetes import fleet as kubernetes_fleet
from kvwatch.agent.fleet.kubernetes import layout
from kvwatch.agent.fleet.kubernetes.api import Api, RefusedError
from kvwatch.agent.fleet.kubernetes.events import Events
from kvwatch.agent.fleet.kubernetes.keeper import Keeper
from kvwatch.agent.fleet.kubernetes.store import KubernetesStore, Renewal
from kvwatch.agent.fleet.leases import Membership
from kvwatch.agent.fleet.store import CompactedError, StoreError
from kvwatch.agent.model.members import Member
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState, Trip
from kvwatch.agent.model.wire import changed
from kvwatch.core.folder import Folder
from kvwatch.core.messages import InputError
from tests.services.certificates import Certificates
from tests.unit.agent.built import Agent
from tests.unit.agent.fleet import Etcd, Link
from tests.unit.samples import Clock
from tests.unit.servers import Deployment

ROOT, SHARED = "/kvwatch/default/", "/kvwatch/default/shared/"
LAYOUT = layout.Layout(ROOT)
SERVER = "https://127.0.0.1:9"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("authority")).ca_file


@pytest.fixture
def account(tmp_path, authority):
    """What a kubelet mounts."""
    (tmp_path / "token").write_text("the.pods.token")
    (tmp_path / "namespace").write_text("inference")
    return {"token_file": str(tmp_path / "token"), "ca_file": authority}


@pytest.fixture
def read(tmp_path, account):
    def read(beside=(), **given):
        fleet = {"kubernetes": account | given} | dict(beside)
        (tmp_path / "config.yaml").write_text(json.dumps({"fleet": fleet}))
        return load(tmp_path / "config.yaml", {}).fleet

    return read


@pytest.mark.parametrize(("host", "url"), [("127.0.0.1", SERVER), ("::1", "https://[::1]:9")])
def test_a_pod_knows_its_server_and_namespace(read, monkeypatch, host, url):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "9")

    assert (read().servers, read().kubernetes.own_namespace) == ([url], "inference")
    assert read(namespace="state").kubernetes.own_namespace == "state"


@pytest.mark.parametrize(
    ("given", "beside", "words"),
    [
        ({}, {}, "KUBERNETES_SERVICE_HOST .* give server"),
        ({"server": "http://127.0.0.1:9"}, {}, "must begin with https://"),
        ({"server": SERVER, "namespace": "../Other"}, {}, "lower-case letters"),
        ({"server": SERVER, "namespace": ""}, {}, "blank"),
        ({"server": SERVER, "token_file": "absent"}, {}, "cannot read .*absent"),
        ({"server": SERVER, "token_file": "config.yaml"}, {}, "must hold one token"),
        ({"server": SERVER, "ca_file": "token"}, {}, "no PEM certificate"),
        ({"server": SERVER, "kubeconfig": "k"}, {}, "no such setting"),
        ({"server": SERVER}, {"endpoints": [SERVER]}, "endpoints is for etcd"),
        ({"server": SERVER}, {"user": "u"}, "user is for etcd"),
        ({}, {"kubernetes": None}, "kubernetes"),
    ],
)
def test_a_mistake_is_named(read, given, beside, words):
    with pytest.raises(InputError, match=words):
        read(beside, **given)


def test_a_token_with_no_namespace_beside_it_needs_one(read, tmp_path):
    (tmp_path / "namespace").unlink()

    with pytest.raises(InputError, match="give namespace"):
        read(server=SERVER)


def test_an_agent_without_kubernetes_does_not_import_its_client():
    script = "import sys, kvwatch.agent.fleet.factory; sys.exit('lightkube' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_keys_that_look_alike_get_valid_names_of_their_own():
    models = ("a%2Fb", "a-b", "A-B", "%E6%A8%A1", "x" * 300, "x" * 301)
    names = {LAYOUT.name(f"{SHARED}models/{model}") for model in models}
    fleets = {layout.Layout(f"/kvwatch/{model}/").labels[layout.FLEET] for model in models}

    assert len(names) == len(fleets) == len(models)
    assert all(re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", n) for n in names | fleets)


def test_a_copy_under_another_name_is_no_key_and_damaged_bytes_are_empty():
    made = LAYOUT.config_map(f"{SHARED}k", b"\xff", None, revision=3)
    assert (LAYOUT.key_of(made), layout.entry("k", made).value) == (f"{SHARED}k", b"\xff")

    made.metadata.name, made.binaryData = "a-backup", {"value.gz": "bm90IGd6aXA="}

    assert (LAYOUT.key_of(made), layout.entry("k", made).value) == (None, b"")


@pytest.fixture
def answering(account, monkeypatch):
    def api(answer):
        monkeypatch.setattr(httpx2, "HTTPTransport", lambda **_: httpx2.MockTransport(answer))
        return Api(KubernetesConfig(server=SERVER, **account), 1)

    return api


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, "<html>a portal</html>"),
        (200, "{}"),
        (200, '{"type": "ADDED", "object": 7, "items": [7], "metadata": 7}'),
        (200, ""),
        (302, ""),
        (429, '{"kind": "Status", "code": 429}'),
        (502, "\x1b[2Jbad gateway"),
        (500, "[]"),
    ],
)
def test_what_is_not_an_api_servers_answer_counts_as_a_failure(answering, status, body):
    store = KubernetesStore(answering(lambda _: httpx2.Response(status, text=body)), ROOT, "a", 1)

    for call in (
        lambda: store.read(SHARED),
        lambda: store.swap(f"{SHARED}k", 0, b"v"),
        lambda: list(store.watch(SHARED, 1)),
        store.renewals,
    ):
        with pytest.raises(StoreError) as failure:
            call()
        assert str(failure.value).isprintable() and failure.type is not CompactedError


def test_an_event_waits_for_a_busy_server_and_old_news_is_not_told(answering):
    statuses, told = [503, 201], []

    def answer(request):
        if (status := statuses.pop(0)) == 201:
            told.append(json.loads(request.content)["message"])
        return httpx2.Response(status, json={"code": status, "metadata": {}, "involvedObject": {}})

    def trip(node, since):
        return Trip(
            serial=1, scope="model", node_id=node, node=node, since=since, by="me", reason="r"
        )

    events = Events(answering(answer), {}, lambda _: ObjectReference(name="m"), lambda: 9000)
    trips = {"old": trip("a", 1000), "new": trip("a", 8990), "theirs": trip("b", 8990)}
    for _ in range(2):
        events.note(ModelState(name="m", trips=trips), lambda change: change.node == "a")

    with pytest.raises(StoreError, match="503"):
        events.send()
    events.send()

    assert told == ["m was disabled, by me on a: r"]


class Leases(Link):
    """Keys in memory, with Leases that only a keeper ends."""

    def __init__(self, keys, renewed):
        super().__init__(keys)
        self._renewed = renewed

    def renewals(self):
        return list(self.etcd and self._renewed.values())

    def expire(self, last):
        return self._renewed.pop(last.lease)

    def delete_keys_of(self, lease):
        self.etcd.revoke(lease)


class Keepers:
    """Two agents, and the keys of two nodes with Leases of 10 s. Only `live` is renewed."""

    def __init__(self):
        self.clock, self.keys = Clock(0), Etcd()
        self.leases = {name: Renewal(name, "0", 10) for name in ("live", "dead")}
        for name in self.leases:
            self.keys.write(f"{SHARED}alive/{name}", b"", name)
        self.all = [self._keeper(name) for name in "ab"]

    def _keeper(self, name):
        store = Leases(self.keys, self.leases)
        return Keeper(store, Cache(store, SHARED, lambda _: None), Node(name, name), 2, self.clock)

    def run(self, seconds, *, renews=True):
        for _ in range(seconds * 2):
            self.clock.now += 0.5
            if renews:
                version = str(self.clock.now)
                self.leases["live"] = dataclasses.replace(self.leases["live"], version=version)
            for keeper in self.all:
                keeper.cache.follow()
                keeper.step()
        return {key.rpartition("/")[2] for key in self.keys.entries if "/alive/" in key}


def test_one_keeper_beats_and_ends_a_lease_once_it_has_run_out():
    keepers = Keepers()

    assert keepers.run(10) == {"live", "dead"}
    assert keepers.run(10) == {"live"}
    assert [keeper.is_keeping for keeper in keepers.all] == [True, False]
    assert sum(entry.key.endswith("/keeper") for entry in keepers.keys.log) == 10


def test_another_takes_over_from_a_keeper_that_stops():
    keepers = Keepers()
    keepers.run(2)
    del keepers.all[0]

    assert keepers.run(6) == {"live", "dead"} and keepers.all[0].is_keeping
    assert keepers.run(12) == {"live"}


def test_an_outage_of_the_api_server_ends_no_lease():
    keepers = Keepers()
    keepers.run(3)
    keepers.run(3, renews=False)
    for is_cut, seconds in ((True, 60), (False, 9)):
        for keeper in keepers.all:
            keeper.store.is_cut = is_cut

        assert keepers.run(seconds, renews=False) == {"live", "dead"}
    assert keepers.run(10) == {"live"}


def test_the_keys_of_a_lease_that_someone_deleted_go_too():
    keepers = Keepers()
    del keepers.leases["dead"]

    assert keepers.run(1) == {"live"}


@pytest.mark.parametrize(("nodes", "waits_s"), [(20, 0), (1000, 10), (5000, 10)])
def test_in_a_large_fleet_a_node_waits_its_turn_to_describe_itself(monkeypatch, nodes, waits_s):
    monkeypatch.setattr("random.uniform", lambda _least, most: most)
    keys, clock = Etcd(), Clock(0)
    for number in range(nodes - 1):
        keys.write(f"{SHARED}alive/{number}", b"")
    cache = Cache(Link(keys), SHARED, lambda _: None)
    membership = Membership(cache, Node("a", "a"), 10, clock, spread_s=0.01)
    member = Member(id="a", name="a", host="a", version="1", mode="observe")

    def told(member):
        cache.follow()
        membership.announce(member)
        cache.follow()
        return cache.read("nodes/a", Member) == member

    assert told(member)
    while not told(changed(member, mode="enforce")) and clock.now < 60:
        clock.now += 1
    assert clock.now == waits_s


def test_in_a_large_fleet_answers_are_spread_out_and_the_asker_waits_for_the_last(monkeypatch):
    keys, clock, waits = Etcd(), Clock(0), []
    for number in range(998):
        keys.write(f"{SHARED}alive/{number}", b"")

    def node(name):
        cache = Cache(Link(keys), SHARED, lambda _: None)
        membership = Membership(cache, Node(name, name), 10, clock, spread_s=0.01)
        cache.follow()
        membership.announce(Member(id=name, name=name, host=name, version="1", mode="observe"))
        cache.follow()
        return cache, rpc.FleetRpc(cache, f"{ROOT}answers/", membership, "Kubernetes", 0.2)

    (heard, answerer), (_, asker) = node("b"), node("a")

    def sleep(seconds):
        waits.append(seconds)
        clock.now += seconds
        if len(waits) == 9:
            heard.follow()
            answerer.hear(*heard.under(rpc.FOLDER), {"topic": lambda _: {}})

    def at_once(target, args, daemon):
        return SimpleNamespace(start=lambda: target(*args))

    monkeypatch.setattr("random.uniform", lambda _least, most: most)
    monkeypatch.setattr(rpc, "time", SimpleNamespace(monotonic=clock, sleep=sleep))
    monkeypatch.setattr(rpc, "threading", SimpleNamespace(Thread=at_once))

    answers = asker.ask("topic", {}, 5, Answers)

    assert [answer["node"] for answer in answers.given] == ["b"]
    assert waits == [1] * 9 + [10]


@pytest.fixture
def agent(account, tmp_path, monkeypatch):
    """It has joined a fleet of 1,000 in memory. Sleeping moves its `clock`."""
    keys, clock = Etcd(), Clock(0)
    for number in range(999):
        keys.write(f"{SHARED}alive/{number}", b"")
    store = Leases(keys, {})
    store.is_deaf, store.try_a_write, store.renew = False, mock.Mock(), mock.Mock()

    def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr("random.uniform", lambda _least, most: most)
    monkeypatch.setattr(kubernetes_fleet, "KubernetesStore", lambda *_: store)
    for module in (rpc, shared_fleet):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock, sleep=sleep))
    config = Config(fleet={"kubernetes": account | {"server": SERVER}})
    made = Agent(config, Folder(tmp_path / "agent"), Deployment().client())
    made.clock = made.fleet._membership.clock = clock
    made.link = store
    made.fleet.follow()
    made.fleet.announce(made.member.describe())
    made.fleet.follow()
    yield made
    made.close()


def test_a_node_with_a_latch_to_publish_does_not_wait_its_turn_to_reconnect(agent):
    agent.fleet._cache.problem = "the watch broke"
    agent.fleet.wait_to_reconnect()
    assert agent.clock.now == pytest.approx(10, abs=0.3)

    agent.switch.disable("m", "me", "a test")
    agent.clock.now = 0
    agent.fleet.wait_to_reconnect()
    assert agent.clock.now == 0.2


@pytest.mark.parametrize(("spread_s", "renewals"), [(0.01, 9), (0, 0)], ids=["kubernetes", "etcd"])
def test_a_node_without_a_watch_renews_its_lease_for_a_while(agent, spread_s, renewals):
    agent.fleet._cache.problem, agent.fleet._membership.spread_s = "the watch broke", spread_s

    for agent.clock.now in range(60):
        agent.fleet.announce(agent.member.describe())

    assert agent.link.renew.call_count == renewals


def test_nodes_that_are_gone_do_not_lengthen_a_round(agent):
    for number in range(999):
        agent.link.delete(f"{SHARED}alive/{number}")
        agent.link.put(f"{SHARED}nodes/{number}", b"")
    agent.fleet.follow()

    assert agent.fleet._membership.round_s() == 0


def test_a_question_that_could_not_be_deleted_goes_later_and_its_answers_at_once(agent):
    fleet, link = agent.fleet, agent.link
    fleet._cache.put("nodes/0", changed(agent.member.describe(), id="0"))
    fleet.follow()

    def own(_question):
        fleet.follow()
        fleet._rpc.withdraw()
        fleet.follow()
        (name,) = fleet._cache.under(rpc.FOLDER)
        link.put(f"{ROOT}answers/{name.removeprefix(rpc.FOLDER)}/0", b"")
        return {}

    with mock.patch.object(fleet._cache, "delete", side_effect=StoreError("429")):
        assert fleet.ask("topic", {}, 1, own).given
    assert link.read(f"{ROOT}answers/")[0] == [] and link.read(SHARED + rpc.FOLDER)[0]

    fleet._rpc.withdraw()
    assert link.read(SHARED + rpc.FOLDER)[0] == []


@pytest.mark.parametrize(("refusals", "tries"), [(2, 3), (9, 5)])
def test_an_answer_is_tried_again_but_not_for_ever(agent, refusals, tries):
    question = rpc._Question(asker="other", topic="topic", body={})
    agent.fleet._cache.put("questions/q", question)
    agent.fleet.follow()
    agent.link.put = mock.Mock(side_effect=[RefusedError("busy", 429)] * refusals + [None])

    agent.fleet._rpc._reply("questions/q", question, {"topic": lambda _: {}})

    assert agent.link.put.call_count == tries


def test_only_two_refusals_in_a_row_are_reported(agent):
    outcomes = [RefusedError("no", 401), None, *[RefusedError("no", 403)] * 2, None]
    agent.link.try_a_write.side_effect = outcomes

    reported = [bool(agent.fleet.check_room() or agent.fleet.warning) for _ in outcomes]

    assert reported == [False, False, False, True, False]


def test_a_deaf_node_says_so_and_still_publishes(agent):
    agent.link.is_deaf = True
    agent.switch.disable("m", "me", "a test")
    agent.fleet.keep()
    agent.fleet.publish()

    assert "hears nothing" in agent.monitor.fleet.findings()[0].detail
    assert agent.fleet.has_published("m")


def test_a_watch_is_deaf_until_it_hears_a_change(answering):
    change = {"type": "ADDED", "object": LAYOUT.config_map(f"{SHARED}k", b"v", None, 2).to_dict()}

    def stream(lines):
        yield from lines
        raise httpx2.ReadTimeout("quiet")

    streams = [stream([]) for _ in range(4)]
    streams.append(stream([json.dumps(change).encode() + b"\n"]))
    api = answering(lambda _: httpx2.Response(200, content=streams.pop(0)))
    store, deaf = KubernetesStore(api, ROOT, "a", 1), []

    while streams:
        with contextlib.suppress(StoreError):
            list(store.watch(SHARED, 1))
        deaf.append(store.is_deaf)

    assert deaf == [False, False, True, True, False]


def test_an_expired_watch_is_not_a_silent_one(answering):
    def silent():
        yield from ()
        raise httpx2.ReadTimeout("quiet")

    expired = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}}
    streams = [silent(), json.dumps(expired), silent()]
    api = answering(lambda _: httpx2.Response(200, content=streams.pop(0)))
    store = KubernetesStore(api, ROOT, "a", 1)

    list(store.watch(SHARED, 1))
    with pytest.raises(CompactedError):
        list(store.watch(SHARED, 1))

    assert list(store.watch(SHARED, 2)) == [[]] and not store.is_deaf


@pytest.mark.parametrize("call", ["renewals", "expire"])
def test_a_keeper_that_cannot_sweep_says_so_until_it_can(call, caplog):
    keepers = Keepers()
    keeper = keepers.all[0]

    with mock.patch.object(keeper.store, call, side_effect=StoreError("forbidden")):
        keepers.run(2)
        assert keeper.problem is None
        assert keepers.run(60) == {"live", "dead"}
        assert "forbidden" in keeper.problem and "forbidden" in caplog.text

    assert keepers.run(20) == {"live"} and keeper.problem is None


def test_only_the_keeper_looks_for_old_answers_and_says_if_it_cannot():
    keepers = Keepers()
    for keeper in keepers.all:
        keeper.store.delete_answers_without = mock.Mock(side_effect=StoreError("forbidden"))

    for _ in range(30):
        alive = keepers.run(1)
        for keeper in keepers.all:
            keeper.sweep_answers()

    assert [k.store.delete_answers_without.call_count for k in keepers.all] == [3, 0]
    assert "old answers" in keepers.all[0].problem and alive == {"live"}


@pytest.mark.parametrize(
    ("reason", "calls"), [("AlreadyExists", ["POST", "PUT"]), ("Conflict", ["POST"])]
)
def test_a_conflict_over_the_quota_does_not_mean_that_a_key_exists(answering, reason, calls):
    made = []

    def answer(request):
        made.append(request.method)
        return httpx2.Response(409, json={"code": 409, "reason": reason})

    with pytest.raises(RefusedError) as refusal:
        KubernetesStore(answering(answer), ROOT, "a", 1).put(f"{SHARED}k", b"v")

    assert made == calls and refusal.value.will_pass
