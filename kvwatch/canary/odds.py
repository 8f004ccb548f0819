"""The error budget, and the sequential test that the statistical signals share.

A test starts with a stake of 1 and multiplies it by each trial's payout. On a healthy deployment
no payout is worth more than 1 on average, whatever the noise. The stake then reaches 1/alpha with
a chance of at most alpha, however long the test goes on (Ville's inequality).
"""

from kvwatch.core import markers

SECONDS_A_YEAR = 365.25 * 86400
# Of one test. Influence disables; Recall and Timing page.
INFLUENCE_ALPHA = 1e-14
ANOMALY_ALPHA = 1e-6
# Echo looks for this many of a marker's words in a row, in so many answers of so many letters.
ECHO_WORDS = 8
ECHO_ANSWERS = 8
ECHO_LETTERS = 4000
# For the tripwire: a whole deployment's output, all of it chosen by someone who is guessing.
GUESSES_A_SECOND = 1e7

_WIN, _LOSS = 1.8, 0.2
_KEPT = 0.1
_RANK_WEIGHTS: list[float] = [rank**-1.5 for rank in range(1, markers.PER_SECOND + 1)]


class Stake:
    def __init__(self, alpha: float, give_up_below: float) -> None:
        self.value = 1.0
        self.trials = 0
        self._alpha = alpha
        self._least = give_up_below

    def bet(self, payout: float) -> None:
        self.value *= payout
        self.trials += 1

    @property
    def convicts(self) -> bool:
        return self.value * self._alpha >= 1

    @property
    def acquits(self) -> bool:
        return self.value < self._least

    @property
    def decided(self) -> bool:
        return self.convicts or self.acquits


def sign_payout(won: bool) -> float:
    """For a comparison that a healthy deployment loses at least as often as it wins."""
    return _WIN if won else _LOSS


def rank_payout(rank: int) -> float:
    """For the planted marker's rank among those of its second. By chance it is any of them."""
    return _KEPT + (1 - _KEPT) * markers.PER_SECOND * _RANK_WEIGHTS[rank - 1] / sum(_RANK_WEIGHTS)


def false_disables_a_year() -> dict[str, float]:
    """Upper bounds for one model. A canary draws one marker a second at most, and each Influence
    test needs one."""
    parts = markers.TAG_WORDS + 1 - ECHO_WORDS + 1
    echo = ECHO_ANSWERS * ECHO_LETTERS * parts * len(markers.WORDS) ** -ECHO_WORDS
    return {
        "influence": SECONDS_A_YEAR * INFLUENCE_ALPHA,
        "echo": SECONDS_A_YEAR * echo,
        "tripwire": SECONDS_A_YEAR * GUESSES_A_SECOND * len(markers.WORDS) ** -markers.TAG_WORDS,
    }
