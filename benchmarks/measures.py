"""How a benchmark times things, and how it shows a figure beside its baseline."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Row:
    measure: str
    found: str
    baseline: str
    ratio: str
    target: str = ""
    # None with a target means that the noise reaches to both sides of it.
    met: bool | None = None

    def cells(self) -> tuple[str, ...]:
        verdict = {True: "met", False: "MISSED", None: self.target and "unresolved"}[self.met]
        return self.measure, self.found, self.baseline, self.ratio, self.target, verdict


def at_most(measure: str, found: list[int], most: int) -> Row:
    return Row(measure, ", ".join(map(str, found)), "", "", f"at most {most}", max(found) <= most)


def show(rows: list[Row]) -> None:
    """As Markdown, with no library: a GPU machine may have only torch and Triton."""
    head = ("Measure", "kvwatch", "Baseline", "Ratio", "Target", "")
    for cells in (head, ("---",) * len(head), *(row.cells() for row in rows)):
        print(f"| {' | '.join(cells)} |", flush=True)


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def best_of(repeats: int, device: torch.device, *works: Callable[[], object]) -> list[float]:
    """The least seconds that each took. They take turns, so that a noisy spell hits all alike."""
    best = [float("inf")] * len(works)
    for _ in range(repeats):
        for number, work in enumerate(works):
            finish(device)
            began = time.perf_counter()
            work()
            finish(device)
            best[number] = min(best[number], time.perf_counter() - began)
    return best


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 2e-3 else f"{seconds * 1e3:.1f} ms"
