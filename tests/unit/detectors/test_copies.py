"""Pages that go to the host and to storage, and come back."""

from unittest import mock

import numpy as np
import pytest
import torch

from kvwatch.core.control import Mode
from kvwatch.detectors.ledger import stored_seals
from kvwatch.detectors.ledger.host_pages import HostPages
from tests.unit.detectors.engine import PAGE_SIZE, Engine, Seq

KEYS, HERE, ELSEWHERE = ["first", "second"], np.array([3, 4]), np.array([6, 7])


class Node(Engine):
    """It is its own `Storage`, whose two dictionaries several nodes may share."""

    def __init__(self, entries=None, seals=None):
        super().__init__()
        self.kv = self.pools["kv"]
        self.entries, self.seals = (
            {} if entries is None else entries,
            {} if seals is None else seals,
        )
        self.host, self.on_host = HostPages(8, PAGE_SIZE, self._drop_all), np.zeros(8, np.int64)
        self.kv.ledger.copies.hosts.append(self.host)

    def evict(self, host_pages=HERE, **prompt):
        """Computes a prompt, and leaves it on the host alone. Another then uses its pages."""
        seq = self.admit("writer", **prompt)
        self.copy_out(seq, host_pages)
        self.end(seq)
        self.end(self.admit("between", token=9))

    def copy_out(self, seq, host_pages):
        pages = seq.pages["kv"][:2]
        self.host.allocated(host_pages)
        self.host.copied(host_pages, *self.kv.ledger.copies.leaving(torch.tensor(pages), None))
        self.on_host[host_pages] = self.kv.content[pages]

    def load(self, named=HERE, copied=HERE, *, starts=True):
        """Returns what a request can share."""
        loaded = Seq("tree", 7, [])
        self.kv.give(loaded, 2 * PAGE_SIZE)
        pages = loaded.pages["kv"]
        self.kv.ledger.copies.returning(torch.tensor(pages), self.host, named)
        if copied is not None:
            self.kv.content[pages] = torch.from_numpy(self.on_host[copied])
        if starts:
            self.kv.ledger.copies.started(0, None)
        return loaded

    def store(self, host_pages=HERE):
        stored_seals.seal(self, self.host, KEYS, host_pages)
        for key, page in zip(KEYS, host_pages, strict=True):
            self.entries.setdefault(key, self.on_host[page])

    def fetch(self):
        self.host.allocated(HERE)
        self.on_host[HERE] = [self.entries[key] for key in KEYS]
        return stored_seals.verify(self, self.host, KEYS, HERE, "reader", self.sink)

    def outcomes(self, check):
        return self.sink.counters().checks.get(check)

    def digest(self, host_page):
        return self.on_host[host_page].tobytes()

    def has_entry(self, key):
        return key in self.entries

    def read_seals(self, keys, number):
        return [self.seals.get((key, number), b"") for key in keys]

    def create_seal(self, key, number, seal):
        self.seals.setdefault((key, number), seal)

    def drop(self, key, seals):
        self.entries.pop(key, None)
        for number in range(seals):
            self.seals.pop((key, number), None)

    def _drop_all(self, keys):
        for key in keys:
            self.drop(key, stored_seals.MOST_SEALS)


@pytest.fixture
def node():
    return Node()


def test_a_page_that_comes_back_whole_raises_nothing_and_is_sealed_again(node):
    node.evict()
    loaded = node.load()
    reader = node.admit("reader", shares=loaded)
    node.step(40)
    assert (node.said(), node.outcomes("host_seals")) == ([], {"verified": 1})

    node.kv.content[loaded.pages["kv"][0]] += 1
    node.step(40)

    assert reader.error and node.said()[0][0] == "late_write"


@pytest.mark.parametrize(
    ("load", "kind"),
    [
        ({"copied": None}, "unwritten_pages"),
        ({"copied": ELSEWHERE}, "unwritten_pages"),
        ({"starts": False}, "unwritten_pages"),
        ({"named": HERE - 2, "copied": HERE - 2}, "unwritten_pages"),
        ({"named": ELSEWHERE, "copied": ELSEWHERE}, "request_mismatch"),
    ],
    ids=["skipped", "wrong copy", "never started", "never filled", "another's entry"],
)
def test_a_bad_load_fails_its_reader_before_its_first_token(node, load, kind):
    node.evict()
    node.evict(ELSEWHERE, token=2)
    node.host.allocated(HERE - 2)

    reader = node.admit("reader", shares=node.load(**load))

    assert reader.error and [said[:2] for said in node.said()] == [(kind, "reader")]


def test_a_page_keeps_its_salt_on_the_host(node):
    node.evict(identity=("salt",))

    node.admit("reader", shares=node.load())

    assert node.said() == [("cache_identity", "reader", "writer")]


def test_a_page_that_is_freed_and_reused_before_its_check_is_collected_raises_nothing(node):
    node.evict()
    node.kv.free(node.load(copied=None).pages["kv"])

    node.admit("next", token=3)
    node.step(40)

    assert node.said() == []


class _Late:
    """A result that the device has not come to, until somebody waits for it."""

    def __init__(self, pending):
        self._pending, self.was_awaited = pending, False

    def ready(self):
        return self.was_awaited

    def result(self):
        self.was_awaited = True
        return self._pending.result()


def test_only_a_step_that_reads_a_load_waits_for_it(node):
    node.evict()
    node.admit("running", token=3)
    loaded = node.load(copied=None)
    (started,) = node.kv.ledger.copies.in_flight
    late = started.is_wrong = _Late(started.is_wrong)

    node.step(3)
    assert not late.was_awaited

    assert node.admit("reader", shares=loaded).error


def test_another_engine_reads_what_was_stored_with_its_label(node):
    node.evict(identity=("salt",))
    node.store()
    other = Node(node.entries, node.seals)

    assert other.fetch() == 2
    assert not other.admit("same", shares=other.load(), identity=("salt",)).error
    assert other.admit("unsalted", shares=other.load()).error
    assert other.outcomes("storage_seals") == {"verified": 1}


@pytest.mark.parametrize(("mode", "usable"), [(Mode.ENFORCE, 1), (Mode.OBSERVE, 2)])
def test_a_wrong_entry_ends_the_hit_and_is_dropped(node, mode, usable):
    node.evict()
    node.store()
    node.entries["second"] += 1
    node.sink.mode = mode

    assert node.fetch() == usable
    assert list(node.entries) == KEYS[:usable]
    assert [(f.kind, f.blocked) for f in node.sink.findings] == [("checksum_mismatch", mode.blocks)]


def test_an_entry_from_an_engine_without_hooks_is_served_and_counted(node):
    node.entries |= dict.fromkeys(KEYS, 77)
    node.evict()
    node.store()  # which must not seal it with the digest of other bytes

    assert node.fetch() == 2 and not node.admit("reader", shares=node.load()).error
    assert (
        node.outcomes("storage_seals") == node.outcomes("host_seals") == {"stored_without_seal": 1}
    )


@pytest.mark.parametrize("entry", ["the first's", "the second's", "half of each"])
def test_two_engines_that_store_one_key_at_once_raise_nothing(node, entry):
    rival = Node({}, node.seals)
    rival.end(rival.admit("so that its bytes differ"))
    for writer in (node, rival):
        writer.evict()
        writer.store()
    assert node.entries != rival.entries
    others = {"the first's": {}, "the second's": rival.entries, "half of each": {"first": -1}}
    node.entries |= others[entry]

    assert node.fetch() == (0 if entry == "half of each" else 2)
    assert node.said() == []


def test_what_a_failed_request_computed_leaves_storage_and_stays_out(node):
    victim = node.admit("victim")
    node.copy_out(victim, HERE)
    node.store()

    node.kv.free(victim.pages["kv"][-1:])
    node.step()
    node.copy_out(victim, ELSEWHERE)

    assert victim.error and not node.entries and not node.seals
    assert not any(stored_seals.may_store(node.host, pages) for pages in (HERE, ELSEWHERE))


def test_an_entry_that_is_stored_again_with_a_few_other_bits_raises_nothing(node, monkeypatch):
    monkeypatch.setattr(Node, "digest", lambda *_: b"the same")
    for _ in range(2):
        node.entries.clear()
        node.evict()
        node.store()

    assert node.fetch() == 2 and not node.admit("reader", shares=node.load()).error
    assert (node.said(), node.outcomes("host_seals")) == ([], {"stored_without_seal": 1})


def test_a_wrong_entry_that_cannot_be_deleted_still_ends_the_hit(node):
    node.evict()
    node.store()
    node.entries["second"] += 1
    node.drop = mock.Mock(side_effect=PermissionError)

    assert node.fetch() == 1


def retract_and_restore(node, *, is_copied):
    seq = node.admit("retracted")
    node.step(2)
    backup = node.kv.content[seq.pages["kv"]].clone()
    node.running.remove(seq)
    node.ledger.releasing(seq, may_resume=True)
    node.kv.free(seq.pages.pop("kv"))
    node.end(node.admit("between", token=9))

    node.kv.give(seq, seq.committed_tokens)
    node.kv.ledger.reserved(seq, 0, seq.committed_tokens)
    if is_copied:
        node.kv.content[seq.pages["kv"]] = backup
    node.kv.ledger.restored(seq)
    node.running.append(seq)
    return seq


def test_a_restored_request_may_be_given_the_prefix_caches_pages(node):
    cached = node.admit("same prompt")
    seq, slots = retract_and_restore(node, is_copied=True), node.kv.ledger.tracker.spec.slots

    node.kv.ledger.rebinding(seq)
    node.kv.free(seq.pages["kv"][:2])
    seq.pages["kv"][:2] = cached.pages["kv"][:2]
    shared = 2 * node.kv.ledger.tracker.spec.slots_per_page
    slots[seq.row, :shared] = slots[cached.row, :shared]
    node.kv.ledger.rebound(seq)
    node.step()

    assert node.said() == []


@pytest.mark.parametrize("is_copied", [True, False])
def test_a_retracted_request_must_come_back_with_its_own_bytes(node, is_copied):
    retract_and_restore(node, is_copied=is_copied)
    node.step()

    assert node.said() == ([] if is_copied else [("unwritten_pages", "retracted", "between")])
