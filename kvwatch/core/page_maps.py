"""Where in a request the faulty pages lie. It holds positions, and nothing of their content."""

from collections.abc import Iterable
from dataclasses import dataclass

MAX_RUNS = 64


@dataclass(frozen=True)
class PageMap:
    """Pages count from the start of what was checked: the request, or the part handed over."""

    total: int
    # The first page of each faulty run, and the page after its last.
    runs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, total: int, faulty: Iterable[int]) -> "PageMap":
        """`faulty` is in rising order. Past the limit, the closest runs are joined."""
        runs: list[list[int]] = []
        for page in faulty:
            if runs and runs[-1][1] == page:
                runs[-1][1] += 1
            else:
                runs.append([page, page + 1])
        widest = sorted(range(1, len(runs)), key=lambda at: runs[at - 1][1] - runs[at][0])
        starts = [0, *sorted(widest[: MAX_RUNS - 1])] if runs else []
        ends = [*starts[1:], len(runs)]
        pairs = zip(starts, ends, strict=False)
        return cls(total, tuple((runs[start][0], runs[end - 1][1]) for start, end in pairs))
