"""Pages that an abandoned transfer could still hit, and the sweep's reach."""

import pytest
import torch

from kvwatch.detectors.ledger import seals, unacknowledged
from kvwatch.engine_hooks.sglang.record import record_of
from tests.rig.parts import Allocator, Pool, Request
from tests.rig.scheduler import Scheduler
from tests.unit.hooks.test_ledger import SIZE, admit, said, slots_of, start, steps

pytestmark = pytest.mark.usefixtures("without_sglang")


def after_an_abort(**options):
    """Its pages are handed out next. Returns the engine and the one who has them."""
    engine, aborted = start(sharing=False, **options), Request("aborted", [3] * 40)
    engine.reserve(aborted)
    pages = engine.rows[aborted.kv.req_pool_idx, :40:SIZE] // SIZE
    engine.release(aborted, insert=False)
    engine.kv.abandoned(record_of(aborted), pages.tolist())
    victim = Request("victim", [1] * 10, [7] * 60)
    engine.receive(victim)
    engine.kv.verified(record_of(victim))
    return engine, victim


def land(engine, victim, page):
    engine.allocator.get_kvcache().layers[:, slots_of(engine, victim, page)] = 99


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("is_in_the_pass", [False, True])
@pytest.mark.parametrize(("earlier_steps", "page"), [(0, 0), (0, 2), (1, 2), (3, 1), (3, 3)])
def test_no_token_is_served_from_it(earlier_steps, page, is_in_the_pass, drafts, overlap):
    engine, victim = after_an_abort(overlap=overlap, drafts=drafts)
    steps(engine, earlier_steps)

    if is_in_the_pass:
        engine.spoil_inputs = lambda _given: victim.to_finish or land(engine, victim, page)
    else:
        land(engine, victim, page)
    steps(engine, 3)

    assert [(f.kind, f.request_id, f.blocked) for f in engine.findings][:1] == [
        ("late_write", "victim", True)
    ]
    assert engine.served_wrongly == set()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafts", [0, 2])
def test_requests_that_come_and_go_on_those_pages_raise_nothing(overlap, drafts):
    engine, _ = after_an_abort(overlap=overlap, drafts=drafts)
    layers = engine.allocator.get_kvcache().layers

    for number in range(12):
        steps(engine, 7)
        # It lands on pages that nobody has.
        layers.view(2, -1, SIZE)[:, engine.allocator.free_pages] = number
        engine.receive(Request(f"r{number}", [number] * (5 + number), [7] * 9))

    assert said(engine) == []


def test_the_aborted_request_is_named_and_the_watch_ends(monkeypatch):
    engine, victim = after_an_abort()
    engine.step()
    land(engine, victim, 2)
    engine.step()
    assert said(engine) == [("late_write", "victim", "aborted", True)]

    monkeypatch.setattr(unacknowledged, "WATCH_S", -1)
    engine, _ = after_an_abort()
    engine.step()
    assert not (engine.kv.unacknowledged.offers or engine.kv.unacknowledged.looks)


@pytest.mark.parametrize("place", range(SIZE))
def test_a_write_to_any_one_token_of_a_sealed_page_is_found(place):
    engine = start()
    victim = admit(engine, "victim")
    steps(engine, 32)

    engine.allocator.get_kvcache().layers[:, slots_of(engine, victim, 1)[place]] = 99
    steps(engine, engine.kv.seals.delay_steps)

    assert [found[:2] for found in said(engine)] == [("late_write", "victim")]


@pytest.mark.parametrize("page_size", [1, 16, 64, 100, 256])
def test_a_gpus_default_sweeps_two_million_tokens_in_64_steps(page_size):
    pages = 2_040_000 // page_size
    budget = seals.default_sweep_pages(torch.device("cuda"), page_size)

    engine = Scheduler(Allocator(pages, page_size, Pool(pages, page_size)), sweep_pages=budget)

    assert engine.kv.seals.delay_steps == 64


def test_a_page_that_is_still_coming_from_the_host_may_change(monkeypatch):
    engine, victim = after_an_abort()
    monkeypatch.setattr(engine.kv.copies, "loading", lambda: [slots_of(engine, victim, 2) // SIZE])
    steps(engine, 1)

    land(engine, victim, 2)
    steps(engine, 1)

    assert said(engine) == []
