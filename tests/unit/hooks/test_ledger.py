"""What the ledger concludes, fault by fault."""

from types import SimpleNamespace

import pytest
import torch

from kvwatch.core.control import Mode
from kvwatch.detectors.ledger import authors, ownership
from tests.rig.parts import Allocator, Pool, Request
from tests.rig.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("without_sglang")
PAGES, SIZE = 200, 4


def start(**options):
    return Scheduler(Allocator(PAGES, SIZE, Pool(PAGES, SIZE)), rows=(8, 256), **options)


def admit(engine, rid, token=None, salt=None, answer=200, prompt=10):
    req = Request(rid, [token or ord(rid[0])] * prompt, [7] * answer, salt)
    engine.admit(req)
    return req


def slots_of(engine, req, page):
    return engine.rows[req.kv.req_pool_idx, page * SIZE : (page + 1) * SIZE].long()


def steps(engine, count):
    for _ in range(count):
        engine.step()


def said(engine):
    return [(f.kind, f.request_id, f.previous_owner, f.blocked) for f in engine.findings]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_page_that_passes_to_another_fails_its_reader_alone_and_names_the_new_owner(overlap):
    engine = start(overlap=overlap)
    victim, bystander = admit(engine, "victim"), admit(engine, "bystander", answer=9)
    steps(engine, 2)

    engine.allocator.free(slots_of(engine, victim, 1))
    heir = admit(engine, "heir", answer=9)
    steps(engine, 12)

    assert said(engine) == [("foreign_page", "victim", "heir", True)]
    assert engine.findings[0].pages.runs == ((1, 2),)
    assert (heir.finished_reason, bystander.finished_reason) == ("length", "length")
    assert (victim.finished_len, engine.served_wrongly) == (3, set())
    assert engine.reporter.counters().checks["ownership"] == {"failed": 1, "verified": 2}


def test_observe_mode_reports_once_and_changes_nothing():
    engine = start(mode=Mode.OBSERVE)
    victim = admit(engine, "victim")

    engine.allocator.free(slots_of(engine, victim, 1))
    admit(engine, "heir")
    steps(engine, 8)

    assert said(engine) == [("foreign_page", "victim", "heir", False)]
    assert engine.served_wrongly == {"victim"}


def test_a_release_by_a_path_without_a_hook_raises_nothing():
    engine = start(sharing=False)
    gone = admit(engine, "gone")

    engine._release(gone, insert=False)
    admit(engine, "next")
    steps(engine, 20)

    assert said(engine) == []


@pytest.mark.parametrize("page", [1, 4], ids=["of the prompt", "of the answer"])
def test_a_stray_write_to_the_page_table_is_found_by_the_sweep(page):
    engine = start(inputs=False)
    victim, other = admit(engine, "victim"), admit(engine, "other")
    steps(engine, 12)

    engine.rows[victim.kv.req_pool_idx, page * SIZE] = slots_of(engine, other, 0)[0]
    steps(engine, 32 * 4)

    assert said(engine) == [("foreign_page", "victim", "other", True)]


def test_a_page_that_the_allocator_gives_out_again_without_a_free_is_found():
    engine = start()
    victim, other = admit(engine, "victim"), admit(engine, "other", prompt=11)
    page = slots_of(engine, victim, 0)[:1] // SIZE

    engine.allocator.free_pages = torch.cat([page, engine.allocator.free_pages])
    steps(engine, 32)

    assert said(engine) == [
        ("late_write", "victim", "other", True),
        ("foreign_page", "other", "victim", True),
    ]
    assert other.finished() and engine.served_wrongly == set()


def test_a_slot_from_outside_the_pool_never_indexes_the_table():
    engine = start(computes=False)
    victim = admit(engine, "victim")

    engine.rows[victim.kv.req_pool_idx, :8] = torch.tensor([2**31 - 1] * 4 + [-9] * 4)
    steps(engine, 32)

    assert [finding.kind for finding in engine.findings] == ["foreign_page"]


def test_decoding_from_pages_that_were_never_filled_is_stopped():
    engine = start()
    req = Request("empty", [1] * 10, [7] * 9)

    engine.receive(req, lands=False)
    steps(engine, 2)

    assert said(engine) == [("unwritten_pages", "empty", None, True)]
    assert engine.served_wrongly == set()


def test_a_hit_on_pages_that_were_cached_unfilled_is_stopped():
    engine = start()
    engine.receive(Request("empty", [1] * 10, [7] * 9), lands=False)

    admit(engine, "reader", token=1)

    assert said(engine) == [("unwritten_pages", "reader", "empty", True)]


@pytest.mark.parametrize("differs", ["cache_salt", "lora_id", "extra_key"])
def test_a_hit_across_a_salt_or_an_adapter_is_stopped_and_its_retry_is_served(differs):
    engine = start()
    engine.tree_cache.key = lambda _req, tokens: tokens
    admit(engine, "alice", token=1, answer=2)

    for rid in ("bob", "retry"):
        req = Request(rid, [1] * 10, [7] * 2)
        setattr(req, differs, "\ud800other")
        engine.admit(req)

    assert said(engine) == [("cache_identity", "bob", "alice", True)]
    assert req.finished_reason == "length"


@pytest.mark.parametrize("exemption", ["beam_group", "multimodal_inputs"])
def test_what_cannot_be_followed_raises_nothing_for_those_who_share_its_pages(exemption):
    engine = start(computes=False)
    engine.tree_cache.key = lambda _req, tokens: len(tokens)
    special = Request("special", [1] * 10, [7] * 6)
    setattr(special, exemption, SimpleNamespace(mm_items=[SimpleNamespace(offsets=None)]))
    engine.admit(special)

    admit(engine, "plain", answer=6)
    steps(engine, 6)

    assert said(engine) == []
    skipped = {"beam_search": 1} if exemption == "beam_group" else {}
    assert (
        engine.reporter.counters().checks["ownership"] == {"verified": 2 - len(skipped)} | skipped
    )


@pytest.mark.parametrize("phase", range(0, 64, 7))
def test_a_late_write_is_found_within_the_stated_delay_and_names_the_pages_last_owner(phase):
    engine = start(sharing=False)
    admit(engine, "aborted", answer=2)
    victim, bystander = admit(engine, "victim"), admit(engine, "bystander")
    steps(engine, 1 + phase)
    delay = engine.reporter.gauges["late_write_delay_steps"]

    engine.allocator.get_kvcache().layers[1, slots_of(engine, victim, 1)] = 99
    steps(engine, delay)

    assert delay == 32 * -(-PAGES // (32 * 4))
    assert said(engine) == [("late_write", "victim", "aborted", True)]
    assert not bystander.finished()


def test_a_late_write_that_the_sweep_has_not_reached_is_found_as_the_request_ends():
    engine = start(sharing=False)
    victim = admit(engine, "victim", answer=5)
    engine.step()

    engine.allocator.get_kvcache().layers[0, slots_of(engine, victim, 0)] = 99
    steps(engine, 4)

    assert said(engine) == [("late_write", "victim", None, False)]


@pytest.mark.parametrize("read_first", [True, False])
def test_an_overwritten_page_in_the_cache_is_never_served_and_leaves_it(read_first):
    engine = start()
    admit(engine, "first", token=1, answer=2)
    admit(engine, "busy")
    node = next(iter(engine.tree_cache.nodes.values()))

    engine.allocator.get_kvcache().layers[0, node.slots] = 99
    if read_first:
        admit(engine, "second", token=1, answer=2)
    else:
        steps(engine, 64)
    last = admit(engine, "last", token=1, answer=2)

    assert said(engine) == [("late_write", "second" if read_first else "first", None, read_first)]
    assert (last.finished_reason, engine.served_wrongly) == ("length", set())


def test_the_delay_is_also_given_in_seconds(clock):
    engine = start()
    engine.ledger._clock = clock
    admit(engine, "long")

    for _ in range(130):
        engine.step()
        clock.now += 0.01

    assert engine.reporter.gauges["late_write_delay_seconds"] == pytest.approx(0.64)


@pytest.mark.parametrize("scrub", [False, True])
def test_scrubbing_zeroes_freed_pages_and_no_others(scrub):
    engine = start(sharing=False, scrub=scrub)
    ending, staying = admit(engine, "ending", answer=4), admit(engine, "staying")
    slots, layers = slots_of(engine, ending, 0), engine.allocator.get_kvcache().layers

    steps(engine, 20)

    free = engine.kv.tracker.pool.free_pages()
    assert not staying.finished()
    assert (engine.served_wrongly, said(engine)) == (set(), [])
    assert not (scrub and layers.view(2, -1, SIZE)[:, free].any())
    engine.retract(staying)
    assert bool(layers[:, slots].any()) is not scrub


def test_a_flush_is_scrubbed_too():
    engine = start(scrub=True)
    admit(engine, "cached", answer=2)
    assert engine.allocator.get_kvcache().layers.any()

    engine.allocator.clear()

    assert not engine.allocator.get_kvcache().layers.any()


def test_after_an_error_the_ledger_says_so_concludes_nothing_and_still_votes(monkeypatch):
    votes = []
    ranks = type("Counting", (), {"combine": lambda _, own: votes.append(own) or own})()
    engine = start(ranks=ranks)
    victim = admit(engine, "victim")
    monkeypatch.setattr(ownership.OwnershipTracker, "decode", lambda *_: 1 / 0)

    engine.allocator.free(slots_of(engine, victim, 0))
    steps(engine, 3)

    assert [finding.kind for finding in engine.findings] == ["blind"]
    assert (
        engine.reporter.coverage.items()
        > {
            "ownership": "hook_error",
            "seals": "hook_error",
            "latch": "active",
        }.items()
    )
    assert (len(votes), len(victim.output_ids)) == (4, 4)


def test_the_names_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(authors, "REMEMBERED_REQUESTS", 3)
    engine = start(sharing=False)

    for number in range(9):
        admit(engine, f"r{number}", answer=2)

    names = map(engine.kv.tracker.authors.name, range(5, 10))
    assert list(names) == [None, None, "r6", "r7", "r8"]
    assert engine.kv.tracker.states == {}
