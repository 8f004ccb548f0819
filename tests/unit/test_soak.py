"""The soak's verdict, and when it aborts. The soak itself is `make soak`."""

import random
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest

from tests.soak import meters
from tests.soak.moments import Moments
from tests.soak.results import Result

_UNSAFE_RELEASE = {"kind": "unsafe_release", "detail": "no acknowledgement"}
_OLD_BUILD = {"kind": "unsafe_config", "detail": "over_length_fix: upgrade"}
GOOD = Result(
    name="leg",
    sglang="0.5.19",
    single_node=False,
    minutes=1,
    outcomes=Counter({("fresh", "completed"): 1000}),
    answers=1000,
    checked=Counter(verified=1100),
    ownership=Counter(verified=1100),
    loads=Counter(),
    tokens=Counter(accepted=9, rejected=4, host=32, storage=16),
    speculates=True,
    has_tiers=True,
    retractions=1,
    mid_transfer_aborts=1,
    flushes=1,
    restarts=1,
    rounds={"clean": 1},
    findings=[_UNSAFE_RELEASE, _OLD_BUILD],
    releases_timed_out=1,
    disabled=False,
    megabytes={"agent": (100, 101)},
)


def test_a_good_leg_has_no_shortfall():
    assert list(GOOD.shortfalls()) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"findings": [{"kind": "blind", "detail": "silent"}]}, "of blind"),
        ({"releases_timed_out": 0}, "of unsafe_release"),
        ({"sglang": "1.0.1"}, "of unsafe_config"),
        ({"disabled": True}, "disabled"),
        ({"checked": Counter(verified=1100, length_only=11)}, "only 98.90% verified"),
        ({"ownership": Counter(verified=900)}, "only 90.00% verified"),
        ({"outcomes": GOOD.outcomes + Counter({("fresh", "failed"): 20})}, "20 requests failed"),
        ({"outcomes": GOOD.outcomes + Counter({("chat", "failed"): 1})}, "shape chat"),
        ({"megabytes": {"agent": (100, 103)}}, "agent grew"),
        ({"retractions": 0}, "no retraction"),
        ({"mid_transfer_aborts": 0}, "no abort"),
        ({"tokens": GOOD.tokens - Counter(rejected=4)}, "no rejected draft"),
        ({"tokens": GOOD.tokens - Counter(storage=16)}, "no hit from storage"),
        ({"loads": Counter(stored_without_seal=11)}, "only 98.90% verified"),
        ({"rounds": {}}, "no canary round"),
    ],
)
def test_each_shortfall_is_named(change, words):
    (shortfall,) = replace(GOOD, **change).shortfalls()

    assert words in shortfall


def test_ranks_with_one_start_are_each_counted(monkeypatch):
    counters = {"checks": {"ownership": {}}, "totals": {}, "handoffs": {"verified": 5}}
    ranks = [{"role": "decode", "rank": n, "started": 1.0, "counters": counters} for n in (0, 3)]
    monkeypatch.setattr(meters, "scrape", lambda *_: [])
    summed = meters.Counters(Mock(roles=["decode"]), Mock(status=lambda: {"engines": ranks}))

    summed.read()

    assert summed.of("handoff") == {"verified": 10}


@pytest.mark.parametrize("request_s", [0.45, 1.5, 4])
def test_aborts_reach_every_part_of_a_request_however_slow_the_machine(request_s):
    moments, quarters = Moments(random.Random(0)), Counter()
    for _ in range(200):
        quarter = min(int(4 * moments.draw() / request_s), 4)
        moments.learn(completed=quarter == 4)
        quarters[quarter] += 1

    assert min(quarters[n] for n in range(4)) >= 15
    # Some outrun their abort, and most do not.
    assert 10 <= quarters[4] < 100
