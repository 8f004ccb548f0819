"""The inputs of a pass whose table lists pages, with its rows in another order than planned."""

import numpy as np
import pytest
import torch

from kvwatch.core.findings import Kind
from kvwatch.detectors.device.block_passes import BlockPass, Seen
from kvwatch.detectors.device.block_readers import CpuReader
from kvwatch.detectors.ledger import wrong_inputs
from kvwatch.detectors.ledger.block_inputs import BlockInputs
from tests.unit.detectors.engine import PAGE_SIZE, PAGES, Engine


def _judge(spoil, *, leaves=False):
    """The first request computes its last two tokens on the second's prefix; the third, one."""
    engine = Engine()
    lender = engine.admit("lender")
    seqs = [engine.admit("borrower", shares=lender), lender, engine.admit("other", token=2)]
    tracker = engine.pools["kv"].ledger.tracker
    inputs, states = BlockInputs(tracker), [tracker.states[seq] for seq in seqs]
    plan = inputs.plan(states, np.array([8, 0, 8]), np.array([1, 9, 1]), [0, 1, 2])
    table = tracker.spec.slots[[2, 1, 0]].clone()
    table[:, 3] = PAGES  # left by an earlier pass, and beyond every length
    positions = torch.tensor([8, 8, *range(9)])
    slots = table[[0, 1, *[2] * 9], positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    given = BlockPass(
        rows=3,
        tokens=11,
        width=PAGES,
        table=table,
        lengths=torch.tensor([9, 9, 9]),
        starts=torch.tensor([0, 1, 2, 11]),
        token_ids=torch.tensor([2, *[1] * 10]),
        positions=positions,
        slots=torch.cat([slots, torch.tensor([-1])]),
    )
    spoil(given)
    if leaves:
        engine.ledger.releasing(lender)
    copied, entries = CpuReader(PAGES, PAGE_SIZE).read(given)
    seen, token_ids = Seen.of(copied, 3, 11), np.array([*[1] * 10, 2])
    inputs.judge(plan, token_ids, seen, np.array([1, 2, 0]), lambda at: entries[at].numpy())
    return {state.seq.id: state.violation for state in states if state.violation}


def _set(name, place, value):
    return lambda given: getattr(given, name).__setitem__(place, value)


def test_right_inputs_pass():
    assert _judge(lambda _given: None) == {}


@pytest.mark.parametrize("start", [7, 8], ids=["inside a page", "on a new page"])
def test_the_shorter_way_passes_a_decode_step_and_none_with_any_number_changed(start):
    engine = Engine()
    seqs = [engine.admit("alice"), engine.admit("bob", token=2)]
    tracker, ones = engine.pools["kv"].ledger.tracker, np.ones(2, dtype=np.int64)
    inputs, states = BlockInputs(tracker), [tracker.states[seq] for seq in seqs]
    inputs.plan(states, 0 * ones, start * ones, [0, 1])
    plan, table = inputs.plan(states, start * ones, ones, []), tracker.spec.slots
    slots = table[:2, start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE
    given = BlockPass(
        rows=2,
        tokens=2,
        width=PAGES,
        table=table,
        lengths=torch.full([2], start + 1),
        starts=torch.arange(3),
        token_ids=torch.tensor([1, 2]),
        positions=torch.full([2], start),
        slots=torch.cat([slots, torch.tensor([-1])]),
    )
    copied, token_ids = CpuReader(PAGES, PAGE_SIZE).read(given)[0], np.array([1, 2])

    assert inputs.is_as_planned(plan, token_ids, copied)
    for change in np.eye(len(copied), dtype=np.int64) * (PAGE_SIZE + 1):
        assert not inputs.is_as_planned(plan, token_ids, copied + change)


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (_set("table", (0, 0), 1), wrong_inputs.TABLE),
        (_set("table", (0, slice(2)), torch.tensor([6, 5])), wrong_inputs.TABLE),
        (_set("lengths", 0, 10), wrong_inputs.LENGTH),
        (_set("slots", 0, -1), wrong_inputs.SLOT),
        (_set("token_ids", 0, 1), wrong_inputs.TOKEN),
        (_set("positions", 0, 7), wrong_inputs.POSITION),
    ],
)
def test_a_wrong_input_marks_its_own_request_alone(spoil, detail):
    assert {name: found.detail for name, found in _judge(spoil).items()} == {"other": detail}


def test_padding_that_writes_to_a_page_marks_its_readers():
    found = _judge(_set("slots", -1, PAGE_SIZE))

    assert {name: f.kind for name, f in found.items()} == dict.fromkeys(
        ["borrower", "lender"], Kind.LATE_WRITE
    )


@pytest.mark.parametrize("leaves", [False, True])
def test_a_spoilt_prompt_marks_those_that_share_it_even_once_its_request_has_left(leaves):
    assert [*_judge(_set("token_ids", 2, 5), leaves=leaves)] == ["borrower", "lender"]
