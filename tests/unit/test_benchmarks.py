import random

import numpy as np
import pytest

from benchmarks.lab import Timed, compare


@pytest.mark.parametrize(
    ("cost", "scatter", "verdicts"),
    [
        (0.002, 0.005, ["met", "met"]),
        (0.03, 0.005, ["MISSED", "MISSED"]),
        (0.002, 0.1, ["unresolved", "met"]),
    ],
)
def test_the_whole_interval_decides_though_one_lab_is_a_tenth_slower(cost, scatter, verdicts):
    rng, clock = random.Random(0), 0.02
    pairs = [
        (
            Timed(on * (1 + rng.gauss(cost, scatter)), np.array([clock + on * cost])),
            Timed(off, np.array([clock])),
        )
        for on, off in [(1, 1.1), (1.1, 1)] * 15
    ]

    assert [row.cells()[-1] for row in compare("cost", pairs, rng)] == verdicts
