"""Checks, after every pass, the pages that an abandoned transfer could still write to.

They are reused like any others, so the pool never runs short. A page must stay as it is from one
look to the next, and one that the pass wrote to must keep its first token.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from kvwatch.core.findings import Kind
from kvwatch.detectors.device.digest import Digester, sealing_digest
from kvwatch.detectors.device.streams import Pending
from kvwatch.detectors.interface import Ids, Int64s, Read, Violation
from kvwatch.detectors.ledger.copies import Copies
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_table import GENERATION, OWNER, READERS
from kvwatch.detectors.ledger.sequences import SequenceState

# Twice the time after which Mooncake gives a copy up.
WATCH_S = 60.0
_DETAIL = "a page was overwritten that an aborted request's transfer had been offered"


@dataclass
class _Look:
    step: int
    pages: Int64s
    on_device: torch.Tensor
    # The ledger's rows from before the pass, and the owners whose KV may still be arriving.
    cells: tuple[torch.Tensor, Pending]
    filling: list[int]
    # Of a look at one request's pages, between passes.
    only: int = 0
    # Both digests, and the generations from after them.
    found: tuple[torch.Tensor, Pending] | None = None


class Unacknowledged:
    def __init__(
        self,
        tracker: OwnershipTracker,
        copies: Copies,
        digester: Digester,
        clock: Callable[[], float],
    ) -> None:
        self.looks = collections.deque[_Look]()
        # Until when, and which pages.
        self.offers = collections.deque[tuple[float, Int64s]]()
        self._tracker, self._digester, self._clock = tracker, digester, clock
        self._copies = copies
        self._pages: tuple[Int64s, torch.Tensor] | None = None
        # By page: whose transfer it is open to, and its generation and digests at the last look.
        # Memory that is never written costs nothing.
        self._known = np.zeros((tracker.spec.pages + 1, 4), dtype=np.int64)

    def add(self, offered: Ids, serial: int) -> None:
        if len(pages := self._digester.buffers.bounded(offered)):
            self.offers.append((self._clock() + WATCH_S, pages))
            self._known[pages, 0], self._pages = serial, None

    def verified(self, state: SequenceState, step: int) -> None:
        """Its transfer has ended, and it may wait long for its first pass."""
        if look := self._begin(step):
            look.only = state.serial
            self._read(look)

    def before_pass(self, step: int) -> None:
        self._begin(step)

    def after_pass(self) -> None:
        """On the stream of the pass."""
        if self.looks and self.looks[-1].found is None:
            self._read(self.looks[-1])

    def judge(self, step: int, written: Int64s | None) -> None:
        """With the slots that the pass wrote, if they are known."""
        while self.looks and self.looks[0].step <= step:
            look = self.looks.popleft()
            if look.only:
                self._compare(look, look.pages[:0])
            elif look.found and look.step == step and written is not None:
                self._compare(look, written)
            else:
                self._known[look.pages, 1] = 0

    def _begin(self, step: int) -> _Look | None:
        tracker, now = self._tracker, self._clock()
        while self.offers and self.offers[0][0] < now:
            self._known[self.offers.popleft()[1], 1], self._pages = 0, None
        if not self.offers:
            return None
        if self._pages is None:
            pages = np.unique(np.concatenate([pages for _, pages in self.offers]))
            self._pages = (pages, tracker.bridge.upload(pages))
        tracker.flush_pending()
        watched = tracker.table.read(self._pages[1])
        # A request can hit a page in the prefix cache before it has come back from the host.
        if loading := self._copies.loading():
            is_loading = torch.zeros_like(tracker.table.columns[READERS], dtype=torch.bool)
            is_loading.index_fill_(0, torch.cat(loading), True)
            watched.readers.masked_fill_(is_loading[self._pages[1]], 0)
        cells = tracker.bridge.download(watched.cells)
        filling = [
            s.serial for s in tracker.states.values() if not s.decoding or now < s.seal_after
        ]
        self.looks.append(look := _Look(step, *self._pages, cells, filling))
        return look

    def _read(self, look: _Look) -> None:
        pages, table = look.on_device, self._tracker.table
        digests = [sealing_digest(self._digester, pages), self._digester.first_tokens(pages)]
        # Last: a page that is given out anew meanwhile has its generation raised before it changes.
        generations = table.columns[GENERATION].index_select(0, pages).long()
        look.found = self._tracker.bridge.download(torch.stack([generations, *digests], dim=1))

    def _compare(self, look: _Look, written: Int64s) -> None:
        assert look.found
        for _, arrival in (look.cells, look.found):
            arrival.result()
        spec, pages = self._tracker.spec, look.pages
        cells, found, known = look.cells[0].numpy(), look.found[0].numpy(), self._known[pages, 1:]
        is_read = (cells[:, READERS] > 0) & (found[:, 0] == cells[:, GENERATION])
        is_known = is_read & (known[:, 0] == found[:, 0])
        if look.only:
            is_kept = is_read & (cells[:, OWNER] == look.only)
        else:
            is_kept = is_known | (is_read & ~np.isin(cells[:, OWNER], look.filling))
            begun = written[written % spec.page_size == 0] if spec.is_by_token else written
            has_changed = (known[:, 1] != found[:, 1]) & ~np.isin(pages, written // spec.page_size)
            has_changed |= (known[:, 2] != found[:, 2]) & ~np.isin(pages, begun // spec.page_size)
            self._blame(pages[is_known & has_changed])
            # A request that has ended still writes its last step to a page that may stay cached.
            self._known[pages[~is_kept], 1] = 0
        self._known[pages[is_kept], 1:] = found[is_kept]

    def _blame(self, pages: Int64s) -> None:
        for state, places in self._tracker.readers_of(pages).items() if len(pages) else ():
            writer, size = int(self._known[pages[0], 0]), self._tracker.spec.page_size
            read = Read(stray_tokens=len(places) * size, stray_from=writer, is_partial=True)
            found = Violation(Kind.LATE_WRITE, _DETAIL, {"pages": len(places)}, writer, read=read)
            self._tracker.mark_violation(state, found)
