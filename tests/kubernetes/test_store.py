"""The store's calls, one at a time, on a real API server."""

import concurrent.futures
import contextlib
import json
import os
import uuid

import pytest

from kvwatch.agent.config.schema import Config
from kvwatch.agent.fleet.cache import Cache
from kvwatch.agent.fleet.kubernetes.layout import Layout
from kvwatch.agent.fleet.store import CompactedError, StoreError
from kvwatch.core.folder import Folder
from tests.kubernetes.server import path
from tests.kubernetes.stepped import client_of
from tests.services.cable import Cable
from tests.services.nodes import eventually
from tests.services.servers import Recorder
from tests.unit.agent.built import Agent
from tests.unit.servers import Deployment


@pytest.fixture
def root():
    return f"/kvwatch/{uuid.uuid4().hex}/"


@pytest.fixture
def shared(root):
    return f"{root}shared/"


@pytest.fixture
def connect(server, stack, root):
    return lambda **settings: stack.enter_context(
        contextlib.closing(client_of(server, root, **settings))
    )


@pytest.fixture
def store(connect):
    return connect()


def values(store, prefix):
    return {entry.key.removeprefix(prefix): entry.value for entry in store.read(prefix)[0]}


def test_of_many_swaps_from_one_revision_one_is_written(store, shared):
    key, revision = f"{shared}models/m", 0
    for turn in range(3):
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            tries = [pool.submit(store.swap, key, revision, b"%d %d" % (turn, n)) for n in range(8)]

        (won,) = (now for is_written, now in (t.result() for t in tries) if is_written)
        assert {t.result()[1] for t in tries} == {won}
        revision = won.revision

    store.delete(key)
    is_written, now = store.swap(key, revision, b"late")
    assert (is_written, now.value, now.revision > revision) == (False, None, True)


def test_any_name_and_any_value_come_back_as_they_were(store, shared):
    # As JSON, more than a ConfigMap holds.
    large = json.dumps([{"url": f"http://10.0.0.1:{n}", "out": True} for n in range(40_000)])
    written = {
        "models/Org%2FModel": b"{}",
        "models/org%2Fmodel": bytes(range(256)),
        "models/%E6%A8%A1%E5%9E%8B": large.encode(),
        f"models/{'-' * 600}": b"",
    }
    for name, value in written.items():
        store.put(shared + name, b"earlier")
        store.put(shared + name, value)

    assert len(large) > 1 << 20 and values(store, shared) == written
    with pytest.raises(StoreError, match="1048576 bytes"):
        store.put(f"{shared}noise", os.urandom(1 << 20))


def test_answers_reach_neither_the_mirror_nor_another_question(store, root, shared):
    for key in ("answers/one/a", "answers/one/b", "answers/two/a", "shared/models/m"):
        store.put(root + key, b"v")

    assert (set(values(store, shared)), set(values(store, f"{root}answers/one/"))) == (
        {"models/m"},
        {"a", "b"},
    )
    store.delete_under(f"{root}answers/one/")
    store.tidy()
    assert values(store, f"{root}answers/one/") == {}
    assert values(store, f"{root}answers/two/") and values(store, shared)


def test_answers_go_once_their_question_is_gone(store, root, shared):
    for key in ("answers/open/a", "answers/gone/a", "answers/gone/b", "shared/questions/open"):
        store.put(root + key, b"v")

    store.delete_answers_without("questions/")
    store.tidy()

    assert values(store, f"{root}answers/gone/") == {}
    assert values(store, f"{root}answers/open/") and values(store, shared)


def test_a_lease_ends_only_as_it_was_seen_and_then_stays_ended(store, shared):
    lease, other = store.grant(10), store.grant(10)
    for name, on in {"mine": lease, "theirs": other, "latch": None}.items():
        store.put(shared + name, b"v", on)

    def seen():
        return next(last for last in store.renewals() if last.lease == lease)

    stale = seen()
    assert store.renew(lease) and not store.expire(stale)
    assert store.expire(seen()) and not store.renew(lease)
    store.delete_keys_of(lease)

    assert [last.lease for last in store.renewals()] == [other]
    assert set(values(store, shared)) == {"theirs", "latch"}


def test_a_key_that_moves_to_a_new_lease_outlives_the_old_one(connect, shared, monkeypatch):
    keeper, owner = connect(), connect()
    old, new = owner.grant(10), owner.grant(10)
    owner.put(f"{shared}alive/a", b"v", old)
    find = keeper._api.find

    def overtaken(*arguments, **named):
        found = find(*arguments, **named)
        owner.put(f"{shared}alive/a", b"v", new)
        return found

    monkeypatch.setattr(keeper._api, "find", overtaken)
    keeper.delete_keys_of(old)

    assert [entry.lease for entry in owner.read(shared)[0]] == [new]


def test_an_expired_watch_is_no_outage_and_misses_nothing(server, connect, shared):
    """A server that has restarted has no history, and answers 410 to the old version."""
    store, writer = connect(timeout_s=1), connect()
    writer.put(f"{shared}deleted", b"v")
    cache = Cache(store, shared, lambda _name: None)
    cache.follow()
    _, old = writer.read(shared)
    writer.put(f"{shared}missed", b"v")
    writer.delete(f"{shared}deleted")
    server.kill()
    server.start()
    with pytest.raises(CompactedError, match="answers 410: too old resource version"):
        list(writer.watch(shared, old))

    for _ in range(2):
        cache.follow()
        assert cache.problem is None

    assert cache.under("") == ["missed"]


def test_a_watch_on_a_dead_connection_is_opened_again(server, connect, store, shared, stack):
    cable = stack.enter_context(contextlib.closing(Cable(server.ports)))
    far, (_, start) = connect(timeout_s=1, ports=cable.ports), store.read(shared)
    dead = far.watch(shared, start)
    assert next(dead) == []

    cable.is_cut = True
    store.put(f"{shared}models/m", b"lost on the way")
    assert list(dead) == []
    cable.is_cut = False

    heard = next(entries for entries in far.watch(shared, start) if entries)
    assert [entry.value for entry in heard] == [b"lost on the way"]


def test_a_watch_that_never_hears_a_keeper_is_a_problem(connect, shared):
    cache, problems = Cache(connect(timeout_s=1), shared, lambda _name: None), []

    for _ in range(3):
        cache.follow()
        problems.append(cache.problem and cache.problem.rpartition(": ")[2])

    assert problems == [None, None, "its watch is silent"]


def test_a_token_that_cannot_be_sent_is_not_shown_and_the_next_one_works(
    server, connect, shared, tmp_path
):
    file, token = tmp_path / "token", server.token_file.read_text()
    file.write_text(token)
    store = connect(cluster={"token_file": str(file)})

    for damaged in (f"{token}\n{token}", f"\xff{token}", "", None):
        file.unlink() if damaged is None else file.write_text(damaged, "latin-1")
        with pytest.raises(StoreError, match=f"^{file} holds no token that can be sent$"):
            store.read(shared)
    file.write_text(token)

    assert values(store, shared) == {}


def test_neither_a_kubeconfig_nor_a_proxy_has_a_say(connect, shared, stack, tmp_path, monkeypatch):
    decoy = stack.enter_context(Recorder())
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": decoy.url}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, decoy.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)

    assert connect().swap(f"{shared}k", 0, b"v")[0] and decoy.calls == []


def test_the_role_reaches_no_other_namespace_and_no_secret(server, connect, shared):
    own = {"Authorization": f"Bearer {server.token_file.read_text()}"}

    with pytest.raises(StoreError, match=r'403: .*cannot list resource "configmaps".*"default"'):
        connect(cluster={"namespace": "default"}).read(shared)
    for plural in ("secrets", "pods"):
        assert server.admin.get(path(plural), headers=own).status_code == 403


@pytest.fixture
def apart(server, stack, tmp_path):
    """Makes an agent with no threads, in a namespace of its own."""

    def agent(namespace, edit=lambda document: document):
        server.add_namespace(namespace, edit)
        server.issue_token(tmp_path / "token", namespace)
        own = {"namespace": namespace, "token_file": str(tmp_path / "token")}
        config = Config(fleet=server.settings(cluster=own, timeout_s=1))
        made = Agent(config, Folder(tmp_path / "agent"), Deployment().client())
        stack.callback(made.close)
        eventually(lambda: made.follow_fleet() or not made.fleet._cache.problem, "its role")
        return made

    return agent


def test_a_quota_that_is_used_up_is_reported_before_a_latch_needs_it(server, apart):
    fleet = apart("full").fleet
    hard = {"count/configmaps": "5"}
    server.create("resourcequotas", {"metadata": {"name": "q"}, "spec": {"hard": hard}}, "full")

    def lack_with(used):
        # No controller runs to count.
        status = {"hard": hard, "used": {"count/configmaps": str(used)}}
        server.edit("resourcequotas/q/status", {"status": status}, "full")
        return lambda: fleet.check_room() or fleet.warning

    is_lacking = lack_with(4)
    eventually(lambda: not is_lacking(), "room")
    eventually(lack_with(5), "the lack of room")
    assert "a latch may not spread" in fleet.warning
    assert "exceeded quota: q" in fleet.warning
    lack_with(4)
    eventually(lambda: not is_lacking(), "room again")
    assert server.objects("configmaps", Layout("/kvwatch/default/").everything, "full") == []


def test_a_role_without_events_costs_no_latch_and_warns_once(apart, caplog):
    def without_events(document):
        if "rules" in document:
            document["rules"] = [r for r in document["rules"] if r["resources"] != ["events"]]
        return document

    agent = apart("mute", without_events)
    for model in ("one", "two"):
        agent.switch.disable(model, "me", "a test")
        agent.fleet.publish()
        agent.fleet.catch_up()
        assert agent.fleet.has_published(model)

    assert caplog.text.count("do not appear as Events") == 1
