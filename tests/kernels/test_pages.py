"""The ledger's Triton kernels against their twins and the page rules, under the interpreter."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import launches
from kvwatch.detectors.ledger import rules
from kvwatch.detectors.ledger.page_ops import Leaving, Marks, Taking
from kvwatch.detectors.ledger.page_table import HELD, OWNER, READERS, WRITTEN, Entries
from tests.rig.kernels import interpreted
from tests.rig.parts import Request
from tests.unit.hooks.test_ledger import SIZE, admit, said, slots_of, start, steps

pytestmark = pytest.mark.usefixtures("without_sglang")
BOTH = (interpreted, contextlib.nullcontext)
_READER = SimpleNamespace(serial=1, identity=1)


def _ints(numbers):
    return torch.from_numpy(np.asarray(numbers, dtype=np.int32))


def _bind(tracker, rng, pages):
    hashes = _ints(rng.integers(0, 3, 1)) if rng.random() < 0.8 else None
    entries = tracker.table.read(_ints(pages))
    hit = rules.PrefixHit(Entries(entries.cells[:1]), _READER, hashes, SIZE)
    is_taken = (entries.owner[1:] != 0) | (entries.readers[1:] > 0)
    count = int(rng.integers(1, 3))
    bound = tracker.ops.bind(Taking(0, count, 1, 1, 1, hashes))
    return rules.mask(hit).any() or is_taken[: count - 1].any(), bound[:2]


def _leave(tracker, rng, pages):
    generations = _ints(rng.integers(0, 3, 1))
    holding = rules.Holding(tracker.table.read(_ints(pages[:1])), _READER, generations)
    leaving = Leaving(
        bound=_ints(pages[:1]),
        place=SIZE,
        count=3,
        serial=1,
        lets_go=bool(rng.integers(2)),
        generations=generations,
        marks=Marks(*rng.integers(0, 3 * SIZE, 6).tolist()),
        hashes=_ints(rng.integers(0, 9, 3)) if rng.integers(2) else None,
        written=int(rng.integers(3 * SIZE)),
        identity=-5,
    )
    return rules.mask(holding).any(), tracker.ops.leave(leaving)[:1]


def _free(tracker, _rng, pages):
    before = tracker.table.read(_ints(pages[:1]))
    tracker.ops.free(torch.tensor([pages[0], -3]))
    tracker.table.cells[0] = 0
    return before.held < 1 or before.readers > 0, ()


def _claim(tracker, _rng, pages):
    before = tracker.table.read(_ints(pages[1:2]))
    tracker.ops.hold(torch.tensor([pages[0] * SIZE, 10**6]))
    tracker.ops.claim(torch.tensor(pages) * SIZE, np.array([[1], [7]]))
    return before.owner != 0 or before.readers > 0, ()


@pytest.mark.parametrize("operation", [_bind, _leave, _free, _claim])
def test_both_leave_the_same_table_and_raise_the_flag_just_where_a_rule_would(operation):
    results = []
    for way in BOTH:
        rng, found = np.random.default_rng(1), []
        with way():
            tracker = start().kv.tracker
            cells, flags = tracker.table.cells, tracker.flags
            for _ in range(40):
                pages = rng.permutation(np.arange(1, 9))[:3].tolist()
                tracker.spec.slots[0, : 3 * SIZE : SIZE] = _ints(pages) * SIZE
                cells[:9] = _ints(rng.integers(0, 3, (9, cells.shape[1])))
                cells[:9, WRITTEN] += SIZE - 1
                for column in (OWNER, READERS, HELD):
                    cells[:9, column] *= _ints(rng.random(9) < 0.9 - 0.3 * (column != HELD))

                is_wrong, given = operation(tracker, rng, pages)

                assert flags.are_raised[flags.close()] == bool(is_wrong)
                kept = (*given, cells[:9], tracker.authors.marks[:9])
                found.append((bool(is_wrong), [tensor.tolist() for tensor in kept]))
        results.append(found)

    assert results[0] == results[1]
    assert {is_wrong for is_wrong, _ in results[0]} == {False, True}


def _free_a_page(engine, victim):
    engine.allocator.free(slots_of(engine, victim, 1))


def _overwrite(engine, victim):
    engine.allocator.get_kvcache().layers[:, slots_of(engine, victim, 1)] = 99


@pytest.mark.parametrize(
    ("strike", "kind"),
    [(_free_a_page, "foreign_page"), (_overwrite, "late_write")],
)
def test_an_engine_on_the_kernels_finds_what_it_does_on_their_twins(strike, kind):
    results = []
    for way in BOTH:
        with way():
            engine = start(overlap=True)
            victim = Request("victim", [1] * 10, [7] * 60)
            engine.receive(victim)
            admit(engine, "ended", token=2, answer=4)
            steps(engine, 4)
            admit(engine, "hit", token=2, answer=3)
            steps(engine, 3)
            assert said(engine) == []
            strike(engine, victim)
            engine.kv.seals._steps = 31
            steps(engine, 3)
        tracker = engine.kv.tracker
        results.append((said(engine), tracker.table.cells.tolist(), tracker.authors.marks.tolist()))

    assert results[0] == results[1]
    assert [found[:2] for found in said(engine)] == [(kind, "victim")]


@pytest.mark.parametrize("page_size", [1, 64])
def test_launches_are_few_and_every_kernel_was_loaded_at_the_start(page_size):
    counted = launches.count(page_size, 300)

    assert len(counted.life) <= 30 and len(counted.step) <= 3 and len(counted.sweep) <= 5
    assert {"_bind", "_add_sampled", "_seal", "_leave", "_free"} <= set(counted.life)
    assert counted.late_forms == set()
