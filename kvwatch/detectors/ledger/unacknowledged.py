"""Checks, after every pass, the pages that an abandoned transfer could still write to.

They are reused like any others, so the pool never runs short. A page must stay as it is from one
look to the next, and one that the pass wrote to must keep its first token. What a pass stores is
not known, so a write during the pass that begins a page goes unseen.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from kvwatch.core.findings import Kind
from kvwatch.detectors.device.digest import Digester
from kvwatch.detectors.device.streams import Pending
from kvwatch.detectors.interface import Ids, Int64s, Read, Violation
from kvwatch.detectors.ledger.copies import Copies
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_table import GENERATION, READERS
from kvwatch.detectors.ledger.sequences import SequenceState

# Twice the time after which Mooncake gives a copy up.
WATCH_S = 60.0
_DETAIL = "a page was overwritten that an aborted request's transfer had been offered"
_ABOVE_ALL_SERIALS = 2**31


@dataclass
class _Look:
    """Its arrays have a column for each of its pages, which are in order."""

    step: int
    is_of_pass: bool
    pages: Int64s
    # The stream of the pass reads these two, so they are kept until it is judged.
    on_device: torch.Tensor
    # From before the pass. 0 for a page that no request reads, which may change.
    generations: torch.Tensor
    # From then too: whether its bytes have all arrived, and whether it has a seal.
    flags: tuple[torch.Tensor, Pending]
    # From after it: the generation if that still holds, the digest, and the first token's.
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
        # When each ends.
        self.offers = collections.deque[float]()
        self._tracker, self._digester, self._clock = tracker, digester, clock
        self._copies = copies
        # In order. Without their copy on the device, some may be of offers that have ended.
        self._pages: Int64s = np.zeros(0, dtype=np.int64)
        self._on_device: torch.Tensor | None = None
        # By page: when its latest offer ends, and whose that is. Unwritten memory costs nothing.
        self._ends = np.zeros(tracker.spec.pages + 1)
        self._writers = np.zeros(tracker.spec.pages + 1, dtype=np.int32)
        # What the last look `found`, with generation 0 where a page has no baseline.
        self._known_pages, self._known = self._pages, np.zeros((3, 0), dtype=np.int32)
        # A look at page 0 loads the kernels now: a load in mid-service can run out of memory.
        self.add([0], 0)
        self._read(self._begin(0, None))
        self.looks.clear()
        self.offers.clear()
        self._pages = self._known_pages

    def add(self, offered: Ids, serial: int) -> None:
        if len(pages := self._digester.buffers.bounded(offered)):
            self.offers.append(self._clock() + WATCH_S)
            self._ends[pages], self._writers[pages] = self.offers[-1], serial
            listed = np.sort(np.concatenate([self._pages, pages]))
            self._pages, self._on_device = listed[np.diff(listed, prepend=-1) > 0], None

    def verified(self, state: SequenceState, step: int) -> None:
        """Its transfer has ended, and it may wait long for its first pass."""
        if self.offers:
            self._read(self._begin(step, state))

    def before_pass(self, step: int) -> None:
        """An offer that has run out gets this look as its last, however late it comes."""
        now = self._clock()
        self._begin(step, None)
        while self.offers and self.offers[0] < now:
            self.offers.popleft()
            self._on_device = None

    def after_pass(self) -> None:
        """On the stream of the pass."""
        if self.looks and self.looks[-1].found is None:
            self._read(self.looks[-1])

    def judge(self, step: int, written: Int64s | None) -> None:
        """With the slots that the pass wrote, if they are known."""
        while self.looks and self.looks[0].step <= step:
            look = self.looks.popleft()
            self._compare(look, written if look.step == step else None)

    def _begin(self, step: int, verified: SequenceState | None) -> _Look:
        tracker, now = self._tracker, self._clock()
        if self._on_device is None:
            self._pages = self._pages[self._ends[self._pages] >= self.offers[0]]
            self._on_device = tracker.bridge.upload(self._pages)
        tracker.flush_pending()
        watched = tracker.table.read(self._on_device)
        is_read = watched.readers > 0
        # A request can hit a page in the prefix cache before it has come back from the host.
        if loading := self._copies.loading():
            is_loading = torch.zeros_like(tracker.table.columns[READERS], dtype=torch.bool)
            is_loading.index_fill_(0, torch.cat(loading), True)
            is_read &= ~is_loading[self._on_device]
        if verified:
            has_arrived = watched.owner == verified.serial
        else:
            states = tracker.states.values()
            filling = sorted(s.serial for s in states if not s.decoding or now < s.seal_after)
            # On a GPU, torch.isin may wait for the device.
            serials = tracker.bridge.upload(np.array([*filling, _ABOVE_ALL_SERIALS]))
            owners = watched.owner.long()
            has_arrived = serials[torch.searchsorted(serials, owners)] != owners
        flags = tracker.bridge.download(torch.stack([has_arrived, watched.seal != 0]))
        generations = watched.generation * is_read
        look = _Look(step, not verified, self._pages, self._on_device, generations, flags)
        self.looks.append(look)
        return look

    def _read(self, look: _Look) -> None:
        pages, table = look.on_device, self._tracker.table
        digests = [self._digester.seals(pages), self._digester.first_tokens(pages)]
        # Last: a page that is given out anew meanwhile has its generation raised before it changes.
        holds = table.columns[GENERATION].index_select(0, pages) == look.generations
        found = [look.generations * holds, *((digest >> 32).int() for digest in digests)]
        look.found = self._tracker.bridge.download(torch.stack(found))

    def _compare(self, look: _Look, written: Int64s | None) -> None:
        """It runs in every step, so only pages that have changed are indexed or searched for."""
        if look.found is None:
            self._known[0] = 0
            return
        for _, arrival in (look.flags, look.found):
            arrival.result()
        (has_arrived, is_sealed), found = look.flags[0].numpy(), look.found[0].numpy()
        self._align(look.pages)
        known, spec = self._known, self._tracker.spec
        if not look.is_of_pass:
            np.copyto(known, found, where=has_arrived)
            return
        is_known = (known[0] == found[0]) & (found[0] != 0)
        changed = np.flatnonzero(is_known & (known[1:] != found[1:]).any(axis=0))
        if written is None:  # no pass writes to a sealed page
            hit = changed[is_sealed[changed]]
        else:
            pages, size = look.pages[changed], spec.page_size
            begun = written[written % size == 0] if spec.is_by_token else written
            keeps_first = (known[2, changed] == found[2, changed]) | np.isin(pages, begun // size)
            hit = changed[~(keeps_first & np.isin(pages, written // size))]
        if len(hit):
            self._blame(look.pages[hit], found[0, hit])
        found[0] *= is_known | has_arrived
        self._known = found

    def _align(self, pages: Int64s) -> None:
        """Once for each offer that begins or ends. A page that stays keeps its baseline."""
        if (before := self._known_pages) is not pages:
            known = np.zeros((3, len(pages)), dtype=np.int32)
            is_old = np.isin(pages, before, kind="table")
            stays = np.isin(before, pages, kind="table")
            for row, old_row in zip(known, self._known, strict=True):
                row[is_old] = old_row[stays]
            self._known_pages, self._known = pages, known

    def _blame(self, pages: Int64s, generations: Ids) -> None:
        """It waits for the device. With overlap, a page may have a new owner since the look."""
        tracker, size = self._tracker, self._tracker.spec.page_size
        tracker.flush_pending()
        now = tracker.table.read(tracker.bridge.upload(pages)).generation.cpu().numpy()
        pages = pages[now == generations]
        writers = self._writers[pages]
        for writer in np.unique(writers).tolist():
            for state, places in tracker.readers_of(pages[writers == writer]).items():
                read = Read(stray_tokens=len(places) * size, stray_from=writer, is_partial=True)
                counts = {"pages": len(places)}
                found = Violation(Kind.LATE_WRITE, _DETAIL, counts, writer, read=read)
                tracker.mark_violation(state, found)
