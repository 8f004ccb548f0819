"""Each statistical signal's false hits on noise alone, and the error budget's arithmetic."""

import random

import numpy as np
import pytest

from kvwatch.canary import odds
from kvwatch.canary.signals import influence, recall, timing
from kvwatch.core import markers

TRIALS = 100_000
# The real thresholds are never reached in so few trials, so the bound is checked at these too.
LOOSE = (10, 100, 1000)


def assert_within_the_bound(peaks):
    """Ville's inequality: a stake reaches `level` in at most one test of `level`."""
    peaks = np.array(peaks)
    assert len(peaks) == TRIALS
    assert (peaks >= LOOSE[0]).any(), "the noise is too tame to show anything"
    for level in LOOSE:
        assert (peaks >= level).sum() <= TRIALS / level
    assert peaks.max() < 1 / odds.ANOMALY_ALPHA


def peak(stake, payouts, most):
    highest = stake.value
    while not stake.decided and stake.trials < most:
        stake.bet(next(payouts))
        highest = max(highest, stake.value)
    return highest


def test_influence_on_heavy_tailed_noise_far_above_its_floor():
    chance = np.random.default_rng(1)
    noise = 30 * chance.standard_t(2, (64, markers.PER_SECOND))
    # The payout for each marker of each row, had chance planted that one.
    payouts = [
        odds.rank_payout(influence.rank(totals, chosen))
        for totals in noise.tolist()
        for chosen in range(markers.PER_SECOND)
    ]
    drawn = iter(chance.choice(payouts, 8 * TRIALS).tolist())

    assert_within_the_bound(
        [peak(influence.new_stake(), drawn, influence.MOST_TRIALS) for _ in range(TRIALS)]
    )


def test_an_effect_below_influences_floor_wins_nothing():
    totals = [0.0] * markers.PER_SECOND
    totals[7] = 0.99 * influence.FLOOR

    assert odds.rank_payout(influence.rank(totals, 7)) < 1


def test_timing_on_a_queue_that_dwarfs_prefill():
    chance = np.random.default_rng(2)
    waits = chance.lognormal(0, 4, (TRIALS // 10, 2)).tolist()
    # Chance decides which of two waits falls to the long prompt.
    payouts = [odds.sign_payout(timing.is_faster(*two[::way])) for two in waits for way in (1, -1)]
    drawn = iter(chance.choice(payouts, 10 * TRIALS).tolist())

    assert_within_the_bound(
        [peak(timing.new_stake(), drawn, timing.MOST_PAIRS) for _ in range(TRIALS)]
    )


def test_recall_on_models_of_every_strength():
    chance, peaks = random.Random(3).random, []
    for _ in range(TRIALS):
        strength, tally, highest = chance(), recall.Tally(), 1.0
        while not tally.done:
            tally.add(chance() < strength, chance() < strength)
            highest = max(highest, tally.stake.value)
        peaks.append(highest)

    assert_within_the_bound(peaks)


def test_no_payout_is_worth_more_than_its_stake_by_chance():
    ranks = range(1, markers.PER_SECOND + 1)

    assert sum(map(odds.rank_payout, ranks)) / len(ranks) == pytest.approx(1)
    assert (odds.sign_payout(True) + odds.sign_payout(False)) / 2 == pytest.approx(1)


def test_the_yearly_chance_of_a_false_disable_is_under_one_in_a_million():
    """For one model. A canary draws one marker a second at most, and Influence needs one."""
    words, parts = len(markers.WORDS), markers.TAG_WORDS + 1 - odds.ECHO_WORDS + 1
    echo = odds.ECHO_ANSWERS * odds.ECHO_LETTERS * parts * words**-odds.ECHO_WORDS
    # A whole deployment's output, all of it chosen by someone who is guessing.
    tripwire = 1e7 * words**-markers.TAG_WORDS

    assert 365.25 * 86_400 * (odds.INFLUENCE_ALPHA + echo + tripwire) < 1e-6
