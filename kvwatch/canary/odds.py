"""The error budget, and the sequential test that the statistical signals share.

A test starts with a stake of 1 and multiplies it by each trial's payout. On a healthy deployment
no payout is worth more than 1 on average, whatever the noise. The stake then reaches 1/alpha with
a chance of at most alpha, however long the test goes on (Ville's inequality).
"""

from kvwatch.core import markers

# Of one test. Influence disables; Recall and Timing page.
INFLUENCE_ALPHA = 1e-14
ANOMALY_ALPHA = 1e-6
# Echo looks for this many of a marker's words in a row, in so many answers of so many letters.
ECHO_WORDS = 8
ECHO_ANSWERS = 8
ECHO_LETTERS = 4000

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
