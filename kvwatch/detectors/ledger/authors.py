"""Remembers whose KV each slot holds, long after its request has gone, to name a leak's victims."""

import collections
import json
from collections.abc import Mapping

import torch

from kvwatch.core.findings import Exposure, Victim
from kvwatch.core.messages import printable
from kvwatch.detectors.interface import PoolSpec, Seq
from kvwatch.detectors.ledger.page_table import STRANGER
from kvwatch.detectors.ledger.sequences import SequenceState

# A finding can name a request among this many of the latest.
REMEMBERED_REQUESTS = 32_768
_LONGEST_NAME = 200
# Of one finding's victims, in JSON. An agent reads no finding of over 1 MiB.
_MOST_BYTES, _BYTES_BESIDE_NAMES = 200_000, 50


class Authors:
    def __init__(self, spec: PoolSpec) -> None:
        # By page and token: a serial, its negative if the slot may still hold what it did, or 0.
        self.marks = spec.slots.new_zeros((spec.pages + 1, spec.page_size), dtype=torch.int32)
        self._names = collections.OrderedDict[int, tuple[str, str | None]]()

    def meet(self, serial: int, seq: Seq) -> None:
        self._names[serial] = (seq.id[:_LONGEST_NAME], seq.tenant)
        if len(self._names) > REMEMBERED_REQUESTS:
            self._names.popitem(last=False)

    def name(self, serial: int) -> str | None:
        return printable(self._names[serial][0]) if serial in self._names else None

    def sign(self, state: SequenceState, pages: torch.Tensor, is_own: torch.Tensor) -> None:
        """Enters what the request has written so far, in those of its pages that are its own."""
        size, serial, seq = self.marks.shape[1], state.serial, state.seq
        marks = self.marks.new_zeros(len(pages) * size)
        copied = state.allocated if state.is_in_doubt else state.written
        if state.is_copied and copied % size:
            # The rest of the last page came along, with whatever the sender had there.
            marks[copied : copied + -copied % size] = STRANGER
        marks[:copied] = -serial if state.is_in_doubt else serial
        if state.decoding:
            marks[state.allocated : seq.committed_tokens] = serial
            if seq.allocated_tokens > seq.committed_tokens:  # drafts
                marks[seq.committed_tokens : seq.allocated_tokens] = -serial
        self.enter(pages, marks.view(-1, size) * is_own[:, None])

    def enter(self, pages: torch.Tensor, marks: torch.Tensor) -> None:
        """A 0 leaves the slot's mark as it is."""
        before = self.marks.index_select(0, pages)
        self.marks.index_copy_(0, pages, torch.where(marks != 0, marks, before))

    def wipe(self, pages: torch.Tensor | None) -> None:
        if pages is None:
            self.marks.zero_()
        else:
            self.marks.index_fill_(0, pages, 0)

    def exposure(self, tokens: Mapping[int, int], *, is_partial: bool) -> Exposure:
        """From the number of tokens that were read with each mark."""
        named, unnamed = collections.Counter[tuple[str, str | None]](), 0
        for mark, count in tokens.items():
            if name := self._names.get(abs(mark)):
                named[name] += count
            unnamed += count * (mark < 0 or not name)
        victims, room = [], _MOST_BYTES
        for (request_id, tenant), count in named.most_common():
            victim = Victim(printable(request_id), count, tenant)
            room -= len(json.dumps([victim.request_id, tenant])) + _BYTES_BESIDE_NAMES
            if room >= 0:
                victims.append(victim)
            else:
                unnamed += count
        return Exposure(tuple(victims), unnamed, is_partial)
