"""What the router action says and does, against stand-ins and with the clock in the test's hand."""

import contextlib
import dataclasses
import errno
import itertools
import socket

import httpx
import pytest

from kvwatch.agent.actions.router.records import FORGET_AFTER_S
from kvwatch.agent.actions.router.replicas import Replica
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.model.state import Admitted
from kvwatch.agent.model.wire import changed
from kvwatch.canary.model import Round, Verdict
from kvwatch.core.folder import Folder
from tests.unit.agent.node import force, rank, tick
from tests.unit.agent.site import Site
from tests.unit.samples import MODEL
from tests.unit.servers import ENGINES, ROUTER

BOTH, PREFILL, DECODE = set(ENGINES.values()), ENGINES["prefill"], ENGINES["decode"]
STRANGER = "http://127.0.0.1:9"
DISCOVERED = {"smg.ai/pod-uid": "1"}


def job(agent):
    return next((job for job in agent.actions.jobs() if job.action == "router"), None)


def disable(agent):
    agent.switch.disable(MODEL, "me", "a test")
    tick(agent)
    return agent


def another_agents(agent):
    """A router action that shares the state with this agent's, and nothing else."""
    made = dataclasses.replace(agent.actions.actions.__self__, _made=None).current()
    return next(action for action in made if action.name == "router")


def states_over(agent, seconds, every_s=10):
    return {tick(agent, every_s) or job(agent).state for _ in range(seconds // every_s)}


class Replicas(Site):
    """Routers with workers of their own, of which `choose` picks one for each request."""

    def __init__(self, count, choose):
        super().__init__()
        self.each = [
            {f"{key}-{number}": worker for key, worker in self.workers.items()}
            for number in range(count)
        ]
        self.hosts = set()
        self._choose = choose

    def serving(self):
        return [{worker["url"] for worker in workers.values()} & BOTH for workers in self.each]

    def handle(self, request):
        if request.url.port != 1:
            return super().handle(request)
        self.hosts.add(request.headers["host"])
        replica = Site()
        replica.workers = self.each[self._choose(request)]
        return replica._route(request, request.url.path.removeprefix("/workers/"))


@pytest.fixture
def resolve(monkeypatch):
    def resolve(*addresses):
        found = [(0, 0, 0, "", (address, 0)) for address in addresses]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)

    return resolve


def test_each_address_is_called_under_the_routers_name(start, resolve):
    addresses = ["127.0.0.2", "127.0.0.3", "::1"]
    resolve(*addresses)
    site = Replicas(3, lambda request: addresses.index(request.url.host))
    agent = disable(start(site, switch={"routers": ["http://routers.test:1"]}))
    assert (job(agent).state, site.serving()) == ("confirmed", [set()] * 3)

    force(agent)

    assert (site.serving(), site.hosts) == ([BOTH] * 3, {"routers.test:1"})


@pytest.mark.parametrize(
    ("other", "cause", "state"),
    [
        ("::1", errno.ECONNREFUSED, "confirmed"),
        ("::1", errno.EMFILE, "pending"),
        ("127.0.0.3", errno.ECONNREFUSED, "pending"),
    ],
)
def test_only_an_unused_address_family_may_go_unanswered(start, resolve, other, cause, state):
    def choose(request):
        if request.url.host == other:
            raise httpx.ConnectError("no") from OSError(cause, "no")
        return 0

    resolve("127.0.0.2", other)
    site = Replicas(1, choose)

    agent = disable(start(site, switch={"routers": ["http://routers.test:1"]}))

    assert (job(agent).state, site.serving()) == (state, [set()])


def test_a_hosts_link_local_address_is_no_replica(start, resolve):
    def choose(request):
        if request.url.host != "127.0.0.2":
            raise httpx.ConnectError("no") from OSError(errno.EINVAL, "it has no scope")
        return 0

    resolve("127.0.0.2", "fe80::1")
    site = Replicas(1, choose)

    agent = disable(start(site, switch={"routers": ["http://routers.test:1"]}))

    assert (job(agent).state, site.serving()) == ("confirmed", [set()])


def test_a_worker_is_not_back_until_every_replica_has_it(start, resolve):
    down = set()

    def choose(request):
        if request.url.host in down:
            raise httpx.ConnectTimeout("no")
        return int(request.url.host == "127.0.0.3")

    resolve("127.0.0.2", "127.0.0.3")
    site = Replicas(2, choose)
    agent = disable(start(site, switch={"routers": ["http://routers.test:1"]}))
    down.add("127.0.0.3")
    force(agent)
    assert (job(agent).state, site.serving()) == ("pending", [BOTH, set()])

    down.clear()
    tick(agent, 5)

    assert site.serving() == [BOTH, BOTH]


@pytest.mark.parametrize("count", [2, 3, 20])
def test_a_balancer_before_several_routers_pages(start, pages, count):
    turns = itertools.cycle(range(count))
    site = Replicas(count, lambda _: next(turns))

    agent = disable(start(site, switch={"routers": [ROUTER]}))

    assert states_over(agent, 40) == {"pending", "failed"}
    assert "several routers answer" in pages.titles()[0]
    assert site.serving() == [set()] * count


@pytest.mark.parametrize("every_s", [10, 60, 120])
@pytest.mark.parametrize("labels", [DISCOVERED, {}])
def test_workers_that_keep_returning_page_until_they_stop(start, site, pages, labels, every_s):
    site.register(url=DECODE, labels=labels)
    agent, states = disable(start(site, router=ROUTER)), set()
    for _ in range(5):
        site.register(url=DECODE, labels=labels)
        states |= states_over(agent, every_s)
        assert site.listed() == set()

    assert (states - {"pending"}, job(agent).state) == ({"failed"}, "failed")
    assert [action for action, _ in pages.events] == ["trigger"]
    assert ("label that the router selects" if labels else "whatever else") in job(agent).detail

    tick(agent, 300)
    assert (job(agent).state, pages.titles()) == ("confirmed", [])


def test_pods_that_return_under_new_addresses_page(start, site):
    agent = disable(start(site, router=ROUTER))
    for port in range(20, 25):
        site.register(url=f"http://127.0.0.1:{port}")
        states_over(agent, 60)

    assert job(agent).state == "failed"


def test_returns_are_remembered_by_the_next_agent(start, site):
    disable(start(site, router=ROUTER))
    for _ in range(2):
        agent = start(site, router=ROUTER)
        tick(agent)
        site.register(url=DECODE)
        tick(agent, 2)

    assert "keep returning" in job(agent).detail


@pytest.mark.parametrize("is_discovered", [True, False])
def test_a_restarted_router_or_a_stopped_discovery_is_watched_and_pages_nobody(
    start, site, pages, is_discovered
):
    site.register(url=DECODE, labels=DISCOVERED if is_discovered else {})
    agent = disable(start(site, router=ROUTER))
    if not is_discovered:
        site.register(url=DECODE)

    assert states_over(agent, 120) == {"pending"}
    tick(agent, 20)
    assert (job(agent).state, pages.events) == ("confirmed", [])


def test_a_second_outage_is_no_return(start, site):
    agent = start(site, router=ROUTER)
    for _ in range(3):
        assert job(disable(agent)).state == "confirmed"
        force(agent)
        assert site.listed() == BOTH


def test_an_admission_from_before_a_removal_does_not_bring_the_worker_back(start, site):
    agent = start(site, router=ROUTER)
    agent.discovery.step()
    force(disable(agent))
    agent.discovery.refresh()
    disable(agent)
    state = agent.switch.state.model(MODEL)
    assert {admitted.url for admitted in state.enable.admitted} == BOTH

    agent.switch.merge(state.enabled(state, state.enable))
    tick(agent, 10)

    assert (agent.switch.state.model(MODEL).trips, site.listed()) == ({}, set())


def test_a_worker_that_was_kept_out_stays_out_whoever_adds_it(start, site):
    def enable(*passed):
        agent.canary.verify = lambda *_: Round(MODEL, verdict=Verdict.CLEAN, passed=list(passed))
        agent.reader.enable.enable(MODEL, "me", "mended", forced=False)

    for info in site.info.values():
        info["disaggregation_mode"] = "null"
    agent = disable(start(site, router=ROUTER))
    agent.switch.stays_out = lambda *_: ()  # they are on other nodes
    enable(DECODE)

    for _ in range(2):
        site.register(url=PREFILL)
        tick(agent, 10)
        assert site.listed() == {DECODE}
    assert "run `kvwatch enable` to verify them" in job(agent).detail

    site.register(url=PREFILL, model_id="the address's next owner")
    tick(agent, 10)
    assert site.listed() == BOTH


@pytest.mark.parametrize(
    ("kept_out", "added", "stays"),
    [("old", "old", False), ("old", "new", True), ("new", "new", False)],
)
def test_another_pod_may_take_the_address_of_one_that_was_kept_out(
    start, site, tmp_path, kept_out, added, stays
):
    def run(name):
        hooks = Folder(tmp_path / name)
        hooks.create()
        rank(hooks, engine=f"{name}:30000", role="unified")
        report = next(hooks.engines.glob("*.json")).read_text()
        site.info["prefill"]["internal_states"] = [{"kvwatch": report}]
        site.down.discard(PREFILL)

    site.info["decode"]["disaggregation_mode"] = "null"
    run("old")
    agent = disable(start(site, router=ROUTER))
    for name in ("old", kept_out):
        run(name)
        agent.discovery.refresh()
        tick(agent, 2)
    site.down.add(PREFILL)
    agent.switch.stays_out = lambda *_: ()  # they are on other nodes
    agent.canary.verify = lambda *_: Round(MODEL, verdict=Verdict.CLEAN, passed=[DECODE])
    agent.reader.enable.enable(MODEL, "me", "mended", forced=False)
    agent.discovery.refresh()

    run(added)
    site.register(url=PREFILL)
    agent.clocks.wall.now += 10
    agent.actions.step()

    assert site.listed() == (BOTH if stays else {DECODE})
    tick(agent, 10)
    assert (job(agent) is None) == stays


def test_an_engine_that_is_listed_at_two_addresses_is_restored_at_both(start, site):
    handle = site.handle

    def with_alias(request):
        if request.url.port == httpx.URL(STRANGER).port:
            request.url = httpx.URL(DECODE + request.url.path)
        return handle(request)

    site.handle = with_alias
    site.info["decode"]["internal_states"] = [{"startup_time": "once"}]
    site.register(url=STRANGER)

    force(disable(start(site, router=ROUTER)))

    assert site.listed() == {*BOTH, STRANGER}


def test_after_a_forced_enable_a_worker_that_did_not_answer_may_be_added(start, site):
    agent = disable(start(site, router=ROUTER))
    site.down.add(PREFILL)
    force(agent)

    site.register(url=PREFILL)
    tick(agent, 10)
    tick(agent)

    assert (site.listed(), job(agent)) == (BOTH, None)


@pytest.mark.parametrize(
    ("spec", "state"),
    [
        ({"model_id": "unknown"}, "pending"),
        ({"model_id": None}, "pending"),
        ({"model_id": "/models/m"}, "pending"),
        ({"model_id": "org/m", "labels": {"model_path": "org/m"}}, "pending"),
        ({"model_id": "unknown", "is_healthy": False}, "confirmed"),
        ({"model_id": None, "runtime_type": "external"}, "confirmed"),
        ({"model_id": "/m", "labels": {"served_model_name": "/m"}}, "confirmed"),
    ],
)
def test_a_worker_of_no_known_model_is_left_alone_and_casts_doubt(start, site, spec, state):
    site.register(url=STRANGER, **spec)
    agent = start(site, router=ROUTER)
    steps = agent.drill.answer({"model": MODEL, "id": "1"})["steps"]

    disable(agent)

    assert (job(agent).state, site.listed()) == (state, {STRANGER})
    assert any(STRANGER in step["detail"] for step in steps) == (state == "pending")


def test_a_worker_that_has_the_model_as_an_alias_goes(start, site):
    site.register(url=STRANGER, model_id="m", models=[{"id": "m", "aliases": [MODEL]}])

    disable(start(site, router=ROUTER))

    assert site.listed() == set()


@pytest.mark.parametrize(
    ("down", "state", "left"), [((), "confirmed", {DECODE}), ([PREFILL], "pending", BOTH)]
)
def test_a_nodes_workers_are_found_without_a_survey_or_doubted(start, site, down, state, left):
    site.down.update(down)
    agent = start(site, switch={"routers": [ROUTER]})

    agent.switch.disable(
        MODEL, "policy", "checksums", scope="node", engines=[f"{socket.gethostname()}:2"]
    )
    tick(agent)

    assert (job(agent).state, site.listed()) == (state, left)


def test_a_nodes_worker_goes_under_whichever_address_the_router_lists(start, site):
    handle, listed = site.handle, "http://127.0.0.2:2"

    def at_both(request):
        request.url = request.url.copy_with(host="127.0.0.1")
        return handle(request)

    site.handle = at_both
    site.info["prefill"]["internal_states"] = [{"startup_time": "once"}]
    del site.workers[f"id-{PREFILL[7:]}"]
    site.register(url=listed)
    agent = start(site, router=ROUTER, engines=[PREFILL])
    agent.discovery.refresh()

    agent.switch.disable(
        MODEL, "policy", "bad", scope="node", engines=[f"{socket.gethostname()}:2"]
    )
    tick(agent)

    assert (job(agent).state, site.listed()) == ("confirmed", {DECODE})


def test_a_nodes_removal_confirms_no_disable_of_the_model(start, site):
    agent = start(site, router=ROUTER)
    agent.switch.disable(
        MODEL, "policy", "bad", scope="node", engines=[f"{socket.gethostname()}:2"]
    )
    tick(agent)
    assert job(agent).state == "confirmed"

    agent.actions.spawn = lambda _: None  # the next attempt takes its time
    disable(agent)

    assert (job(agent).state, site.listed()) == ("pending", {DECODE})


def test_routers_under_one_host_are_each_told(start, site):
    other, handle = Site(), site.handle

    def by_path(request):
        if request.url.port != 1:
            return handle(request)
        _, name, path = request.url.path.split("/", 2)
        request.url = request.url.copy_with(path=f"/{path}")
        return (handle if name == "a" else other.handle)(request)

    site.handle = by_path

    agent = disable(start(site, switch={"routers": [f"{ROUTER}/a", f"{ROUTER}/b"]}))
    other.register(url=DECODE)
    tick(agent, 2)

    assert (site.listed(), other.listed()) == (set(), set())


@pytest.fixture
def other_host(site, monkeypatch):
    """Its router is at the same loopback address. Within it, calls reach that host's servers."""
    there, handle, is_there = Site(), site.handle, []
    site.handle = lambda request: (there.handle if is_there else handle)(request)

    monkeypatch.setattr(Fleet, "is_shared", True)

    @contextlib.contextmanager
    def within():
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "there")
            is_there.append(True)
            yield there
            is_there.clear()

    return within


def test_each_hosts_own_router_gets_its_own_workers_back(start, site, other_host):
    agent = disable(start(site, switch={"routers": [ROUTER]}))
    with other_host() as there:
        del there.workers[f"id-{PREFILL[7:]}"]
        action = another_agents(agent)
        action.disable(agent.switch.state.model(MODEL))
    force(agent)

    with other_host():
        action.enable(agent.switch.state.model(MODEL))

    assert (site.listed(), there.listed()) == (BOTH, {DECODE})


def test_a_worker_on_another_hosts_loopback_returns_by_its_name(start, site, other_host):
    agent = disable(start(site, router=ROUTER))
    with other_host() as there:
        there.info["decode"]["internal_states"] = [{"startup_time": "there"}]
        engine = next(e for e in agent.discovery.refresh().engines if e.source == DECODE)
        action = another_agents(agent)
        action.disable(agent.switch.state.model(MODEL))
    state = agent.switch.state.model(MODEL)
    force(agent)
    enable = agent.switch.state.model(MODEL).enable
    found = Admitted(url="http://127.0.0.2:3", name=engine.name, instance=engine.instance)
    enable = changed(enable, serial=2, admitted=(*enable.admitted, found))
    agent.switch.merge(state.enabled(state, enable))

    with other_host():
        action.enable(agent.switch.state.model(MODEL))

    assert DECODE in there.listed()


def test_the_workers_of_a_host_that_is_gone_are_forgotten(start, site, other_host):
    agent = disable(start(site, switch={"routers": [ROUTER]}))
    with other_host():
        another_agents(agent).disable(agent.switch.state.model(MODEL))
    force(agent)

    tick(agent, FORGET_AFTER_S + 1)

    assert not any(worker.out for worker in agent.switch.state.model(MODEL).workers.values())


def test_an_attempt_that_an_enable_overtook_removes_nothing(start, site):
    agent = disable(start(site, router=ROUTER))
    earlier = agent.switch.state.model(MODEL)
    force(agent)
    site.register(url=STRANGER)

    another_agents(agent).disable(earlier)

    assert site.listed() == {*BOTH, STRANGER}


def test_workers_that_are_removed_again_as_they_return_are_not_lost(start, site, monkeypatch):
    agent, add = disable(start(site, router=ROUTER)), Replica.add

    def overtaken(*arguments):
        monkeypatch.setattr(Replica, "add", add)
        absent = add(*arguments)
        agent.switch.disable(MODEL, "me", "again")
        another_agents(agent).disable(agent.switch.state.model(MODEL))
        return absent

    monkeypatch.setattr(Replica, "add", overtaken)
    monkeypatch.setattr(agent.actions, "settle", lambda *_: agent.actions.step())
    force(agent)
    tick(agent, 2)
    assert site.listed() == set()

    force(agent)

    assert site.listed() == BOTH


def test_a_worker_that_is_forgotten_is_not_said_to_be_back(start, site):
    agent = disable(start(site, router=ROUTER))
    site.down.add(PREFILL)
    force(agent)

    tick(agent, FORGET_AFTER_S + 1)

    assert job(agent).detail == f"workers that stayed out for a day are forgotten: {PREFILL}"


def test_a_router_that_stops_listing_workers_is_not_taken_for_a_proxy(start, site):
    agent = disable(start(site, router=ROUTER))
    site.broken[f"{ROUTER}/workers"] = 404
    tick(agent, 2)
    assert job(agent).state == "pending"

    agent.switch.disable("another", "me", "a test")
    tick(agent)
    assert agent.actions.jobs("another")[-1].state == "skipped"


def test_a_list_without_end_is_refused(start, site):
    site._route = lambda *_: httpx.Response(200, content=itertools.repeat(b" " * 2**20, 99))

    agent = disable(start(site, router=ROUTER))

    assert (job(agent).state, "limit of 16 MiB" in job(agent).detail) == ("pending", True)
