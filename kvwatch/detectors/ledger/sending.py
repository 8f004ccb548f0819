"""Checks, on a transfer worker's thread, that the pages that it sent were the request's own."""

from collections.abc import Sequence

import numpy as np
import torch

from kvwatch.core.findings import Kind
from kvwatch.detectors.device import streams
from kvwatch.detectors.interface import Ids, Violation
from kvwatch.detectors.ledger import rules
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.sequences import Binding, SequenceState

# A chunk's pages, and the request's binding from when it was queued. A later one may have swapped
# them for equal ones.
Sent = tuple[Ids, Binding]
_NOT_ITS_OWN = Violation(Kind.FOREIGN_PAGE, "the transport was given pages that are not its own")


class Sending:
    def __init__(self, tracker: OwnershipTracker) -> None:
        self._tracker = tracker
        self._stream = streams.side_stream(tracker.spec.slots.device)

    def check(self, state: SequenceState, sent: Sequence[Sent]) -> None:
        if (binding := state.binding) is None:
            return
        table = self._tracker.table

        def holding() -> rules.Holding:
            return rules.Holding(table.read(binding.pages), state, binding.generations)

        def is_faulty(upload: streams.Upload) -> torch.Tensor:
            """1 if it has lost a page, and 2 more for each chunk with a stray one."""
            for bound in (binding, *(earlier for _, earlier in sent)):
                self._tracker.bridge.follow(bound.made)
            own = (torch.isin(upload(np.array(ids, np.int32)), b.pages).all() for ids, b in sent)
            return sum((2 * ~is_own for is_own in own), rules.mask(holding()).any().int())

        if not (found := self._stream.submit(is_faulty).result()):
            return
        with torch.cuda.device_of(table.cells):  # type: ignore[no-untyped-call]
            lost = rules.judge(holding(), self._tracker.spec.page_size)
        # The binding is dropped before the engine frees anything of its own accord.
        if state.violation is None and lost and state.binding is binding:
            state.violation = lost
        elif state.violation is None and found > 1:
            state.violation = _NOT_ITS_OWN
