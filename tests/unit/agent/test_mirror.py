from types import SimpleNamespace

from kvwatch.agent.fleet.cache import Cache
from kvwatch.agent.fleet.leases import LeaseHolder
from kvwatch.agent.fleet.store import CompactedError, Entry, StoreError

CLAIM = Entry("/p/claim", LeaseHolder(node="other").encode(), 5)


def mirrored():
    etcd = SimpleNamespace(read=lambda _: ([], 4), watch=lambda *_: [[]])
    changes = []
    cache = Cache(etcd, "/p/", changes.append)
    cache.follow()
    return etcd, cache, changes


def failing(error):
    def watch(*_):
        raise error

    return watch


def test_an_answer_that_the_watch_overtook_brings_no_deleted_key_back():
    etcd, cache, _ = mirrored()
    etcd.watch = lambda *_: [[CLAIM], [Entry(CLAIM.key, None, 6)]]
    etcd.swap = lambda *_: cache.follow() or (False, CLAIM)

    assert not cache.swap("claim", 0, LeaseHolder(node="this"))
    assert cache.entry("claim") is None


def test_a_key_that_went_while_etcd_was_unreachable_counts_as_a_change():
    etcd, cache, changes = mirrored()
    for etcd.watch in (lambda *_: [[CLAIM]], failing(StoreError("cut")), lambda *_: [[]]):
        cache.follow()

    assert (changes, cache.entry("claim"), cache.problem) == (["claim", "claim"], None, None)


def test_a_compaction_is_a_problem_only_if_reading_anew_does_not_help():
    etcd, cache, _ = mirrored()
    etcd.watch = failing(CompactedError("compacted"))

    assert [cache.follow() or cache.problem for _ in range(2)] == [None, "compacted"]
