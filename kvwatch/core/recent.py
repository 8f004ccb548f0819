"""What each check made of its latest requests, worked out from counters that only rise."""

import collections
from collections.abc import Mapping

from kvwatch.core.reports import Outcomes

# A check's latest requests are those of the last minute, but no fewer and no more than these.
# So an idle engine keeps its last result, and a busy one shows a change within seconds.
RECENT_S = 60.0
LEAST_REQUESTS, MOST_REQUESTS = 20, 200

_Batch = tuple[float, collections.Counter[str]]


class RecentOutcomes:
    def __init__(self) -> None:
        self._counted: Mapping[str, Mapping[str, int]] = {}
        # For each check, newest first: when some outcomes were first seen, and which.
        self._batches: dict[str, list[_Batch]] = {}

    def update(self, counted: Mapping[str, Mapping[str, int]], now: float) -> Outcomes:
        """`counted` is each check's outcomes since the rank started."""
        recent = {}
        for check, outcomes in counted.items():
            new = collections.Counter(outcomes) - collections.Counter(self._counted.get(check, {}))
            batches = [(now, new)] * bool(new) + self._batches.get(check, [])
            self._batches[check], recent[check] = _latest(batches, now)
        self._counted = counted
        return recent


def _latest(batches: list[_Batch], now: float) -> tuple[list[_Batch], dict[str, int]]:
    """The order within a batch is unknown, so one that fits only in part counts in proportion."""
    kept, requests = [], 0
    outcomes: collections.Counter[str] = collections.Counter()
    for seen, batch in batches:
        room = (MOST_REQUESTS if now - seen < RECENT_S else LEAST_REQUESTS) - requests
        if room <= 0:
            break
        share = min(1, room / batch.total())
        outcomes += collections.Counter({name: round(n * share) for name, n in batch.items()})
        requests += batch.total()
        kept.append((seen, batch))
    return kept, dict(outcomes)
