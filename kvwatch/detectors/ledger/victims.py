"""Works out whose KV a request has read. For findings only, as it waits for the device."""

import collections

import numpy as np
import torch

from kvwatch.core.findings import Exposure
from kvwatch.detectors.interface import Read
from kvwatch.detectors.ledger.ownership import OwnershipTracker
from kvwatch.detectors.ledger.page_table import OWNER, STRANGER
from kvwatch.detectors.ledger.sequences import SequenceState


def exposure(
    tracker: OwnershipTracker, reader: SequenceState | None, read: Read, *, goes_on: bool = False
) -> Exposure:
    """A reader that `goes_on` will read whatever its pages' other users write next."""
    tokens = collections.Counter[int]()
    if read.stray_tokens or read.stray_from:
        tokens[read.stray_from or STRANGER] = read.stray_tokens
    is_held = reader is not None and tracker.states.get(reader.seq) is reader
    if reader and is_held and len(read.positions):
        tokens.update(_marks(tracker, reader, read))
    is_lost = bool(len(read.positions)) and not is_held
    return tracker.authors.exposure(tokens, is_partial=read.is_partial or goes_on or is_lost)


def first_of(found: Exposure | None) -> str | None:
    return found.victims[0].request_id if found and found.victims else None


def _marks(tracker: OwnershipTracker, reader: SequenceState, read: Read) -> dict[int, int]:
    spec, table, size = tracker.spec, tracker.table, tracker.spec.page_size
    tracker.flush_pending()
    wanted = np.asarray(read.positions, dtype=np.int64)
    if read.row is None:  # its last page is not full
        wanted = wanted[wanted < max(reader.allocated, reader.seq.allocated_tokens)]
    positions = torch.from_numpy(wanted).to(spec.slots.device)
    row = spec.slots[reader.row if read.row is None else read.row]
    if spec.slots_per_page == size:
        pages, places = table.pages_of(row[positions]), row[positions].long() % size
    else:
        pages, places = table.pages_of(row[positions // size]), positions % size
    owners = set(table.columns[OWNER][pages].tolist())
    for state in tracker.states.values():
        if state.serial in owners and state is not reader:
            tracker.enter(state, signs=True)
    found = collections.Counter(tracker.authors.marks[pages, places].tolist()).items()
    return {mark: count for mark, count in found if abs(mark) not in (0, reader.serial)}
