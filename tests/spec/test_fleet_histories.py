"""No unverified engine serves, every leak and disable pages, and each engine is probed or overdue.

`FLEET_HISTORIES=500` runs more.
"""

import collections
import logging
import os

import pytest

from kvwatch.agent.alerting.manager import AlertManager
from kvwatch.agent.checks.canary.scheduler import CanaryScheduler
from kvwatch.agent.inventory.local import LocalEngines
from kvwatch.agent.workflows.enable import EnableWorkflow
from tests.spec import histories

SEEDS = range(int(os.environ.get("FLEET_HISTORIES", "20")))


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL + 1, "kvwatch")


def run(folder):
    return sum((histories.run(folder / str(seed), seed) for seed in SEEDS), collections.Counter())


def test_three_agents_keep_their_promises_whatever_fails(tmp_path):
    seen = run(tmp_path)

    print(dict(seen))
    assert seen.keys() >= {
        *("model out", "node out", "enable", "kept out", "enable on a full disk", "silence"),
        *("relayed page", "probed", "overdue"),
    }


@pytest.mark.parametrize(
    ("owner", "name", "flawed", "promise"),
    [
        (LocalEngines, "are_verified", lambda *_: True, "no unverified engine"),
        (EnableWorkflow, "_flush", lambda *_: {}, "no unverified engine"),
        (AlertManager, "_stand_in", lambda *_: None, "is paged"),
        (CanaryScheduler, "watch", lambda *_: None, "is probed or overdue"),
    ],
)
def test_the_histories_notice_a_flaw(tmp_path, monkeypatch, owner, name, flawed, promise):
    monkeypatch.setattr(owner, name, flawed)

    with pytest.raises(histories.BrokenPromiseError, match=promise):
        run(tmp_path)
