"""Remembers whose KV each slot holds, long after its request has gone, to name a leak's victims."""

import collections
import json
from collections.abc import Mapping

import torch

from kvwatch.core.findings import Exposure, Victim
from kvwatch.core.messages import printable
from kvwatch.detectors.interface import PoolSpec, Seq
from kvwatch.detectors.ledger.page_ops import Marks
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

    @staticmethod
    def marks_of(state: SequenceState, page_size: int) -> Marks:
        """What the request has written so far."""
        copied = state.allocated if state.is_in_doubt else state.written
        # The rest of the last page came along, with whatever the sender had there.
        stranger_end = copied + -copied % page_size * state.is_copied
        marks = Marks(stranger_end, copied, -state.serial if state.is_in_doubt else state.serial)
        if state.decoding:
            marks.decoded, marks.committed = state.allocated, state.seq.committed_tokens
            marks.drafted = state.seq.allocated_tokens
        return marks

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
