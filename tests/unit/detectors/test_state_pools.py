"""Where a request's recurrent state may be copied from."""

from types import SimpleNamespace

import pytest
import torch

from kvwatch.detectors.ledger.state_pools import RecurrentLedger
from tests.unit.detectors.engine import Engine


@pytest.mark.parametrize("source", ["a checkpoint", "a free slot", "a running request's"])
def test_only_a_checkpoint_is_a_source(source):
    engine, slot = Engine(), torch.arange(5)[:, None]
    kv, by_row = engine.pools["kv"].ledger, torch.zeros(64, dtype=torch.int64)
    slots = SimpleNamespace(count=4, by_row=by_row, free_slots=lambda: slot[4])
    ledger = RecurrentLedger(kv.tracker, slots, engine.sink)
    kv.state_pools.append(ledger)
    first = engine.admit("first")
    by_row[first.row] = 1
    ledger.begun(slot[1], None)
    second = engine.admit("second", token=2)
    by_row[second.row] = 2

    copied = {"a checkpoint": 3, "a free slot": 4, "a running request's": 1}[source]
    ledger.begun(None, (slot[copied], slot[2]))
    engine.step()

    assert bool(second.error) == (source != "a checkpoint")
