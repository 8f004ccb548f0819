"""A handoff whose sides are split differently. One array is the truth, and ranks hold views."""

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from kvwatch.core.findings import Kind
from kvwatch.core.stamp import PromptId, Stamp, Unhashed
from kvwatch.detectors.device.buffers import PagedBuffers, Region
from kvwatch.detectors.device.streams import InlineStream
from kvwatch.detectors.handoff import parts
from kvwatch.detectors.handoff.buffers import HandoffBuffers, State
from kvwatch.detectors.handoff.parts import Share, Whole
from kvwatch.detectors.handoff.rules import Reservation
from kvwatch.detectors.handoff.verification import Destinations, Verification

LAYERS, HEADS, SIZE, TOKENS, PAGES, ROOM = 4, 4, 4, 30, 8, 5
STAMP = Stamp(
    prompt=PromptId(12345, TOKENS),
    start=0,
    tokens=TOKENS,
    pages=PAGES,
    unhashed=Unhashed.UNSUPPORTED_PARALLELISM,
)
_RANDOM = np.random.default_rng(1)
KV, STATE = (_RANDOM.integers(2**62, size=(LAYERS, *s)) for s in ((32, HEADS, 3), (1, 5)))


class Rank:
    """It has these layers, heads and tokens, in pages that are in no order."""

    def __init__(self, layers=slice(None), heads=slice(None), tokens=slice(None), seed=0):
        rng, own = np.random.default_rng(seed), KV[layers, tokens, heads]
        self.pages = rng.permutation(12)[: own.shape[1] // SIZE]
        self.kv = rng.integers(2**62, size=(len(own), 12, SIZE, *own.shape[2:]))
        self.kv[:, self.pages] = own.reshape(len(own), -1, SIZE, *own.shape[2:])
        self.state = STATE[layers].copy()
        self.buffers = HandoffBuffers(
            _paged(self.kv),
            [],
            SIZE,
            [State("dsa", 0, _paged(self.state))],
            InlineStream(),
            heads=own.shape[2],
        )


def _paged(layers):
    regions = [Region(layer.ctypes.data, layer.nbytes, layer[0].nbytes) for layer in layers]
    return PagedBuffers(regions, torch.device("cpu"))


@dataclass
class Split:
    receiver: dict
    # What each sender holds, its share, and the pages that it sends.
    senders: list


def _stages(turns=((0, PAGES),), **share):
    return [
        ({"layers": layers}, Share(stage=stage, turn=turn, **share), sent)
        for stage, layers in enumerate([slice(0, 1), slice(1, 4)])
        for turn, sent in enumerate(turns)
    ]


_ALL, _SLICED = (0, PAGES), {"has_state": False}
SPLITS = {
    "pipeline": Split({}, _stages()),
    "pipeline and context": Split({}, _stages([(0, 3), (3, PAGES)])),
    "two ranks to one": Split(
        {},
        [({"heads": slice(h, h + 2)}, Share(heads=(0, h, 2), **_SLICED), _ALL) for h in (0, 2)],
    ),
    "one rank to two": Split(
        {"heads": slice(2, 4)}, [({}, Share(heads=(2, 0, 2), **_SLICED), _ALL)]
    ),
    "copies of one head": Split(
        {"heads": slice(0, 1)},
        [({"heads": slice(0, 1)}, Share(heads=(0, 0, 1), **_SLICED), _ALL)] * 2,
    ),
    "pipeline to every other token": Split(
        {"tokens": slice(1, None, 2)}, _stages(heads=(0, 0, HEADS), every=2, offset=1, **_SLICED)
    ),
}
each_split = pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)


def send(split, *, full=False):
    stamp, said = dataclasses.replace(STAMP, full=full), []
    for seed, (holds, share, (first, end)) in enumerate(split.senders, 1):
        rank, middle = Rank(**holds, seed=seed), (first + end) // 2
        chunks = {first: rank.pages[first:middle], middle: rank.pages[middle:end]}
        said.append(
            parts.decode(parts.hash_part(rank.buffers, share, stamp, chunks, [[0]]).encode())
        )
    return said


def verify(receiver, said):
    size = SIZE * said[0].share.every
    verification = Verification(
        Reservation(handoff_id=ROOM, prompt=STAMP.prompt, start=0, tokens=TOKENS, page_size=size),
        (receiver.buffers, Destinations(receiver.pages, [[0]])),
        0,
        expects_stamp=True,
        grace_s=0,
        parts=Whole(said),
    )
    result = verification.advance([ROOM, *STAMP.encode(ROOM)], 0)
    outcomes = {check.value: outcome for check, outcome in result.outcomes.items()}
    return outcomes, result.violation and result.violation.kind


@each_split
@pytest.mark.parametrize("full", [False, True])
def test_the_parts_add_up_only_if_every_page_of_every_layer_and_head_has_come(split, full):
    receiver, said = Rank(**split.receiver), send(split, full=full)
    state = "verified" if said[0].share.has_state else "unsupported_parallelism"
    passed = {"length": "verified", "checksum": "verified", "state_checksum": state}
    assert verify(receiver, said) == (passed, None)

    layers, _, _, heads, _ = receiver.kv.shape
    by_head = [slice(h, h + 1) for h in range(heads)] if said[0].share.heads else [slice(None)]
    for layer, page, head in itertools.product(range(layers), receiver.pages, by_head):
        receiver.kv[layer, page, :, head] += 1
        assert verify(receiver, said)[1] is Kind.CHECKSUM_MISMATCH
        receiver.kv[layer, page, :, head] -= 1


@each_split
def test_pages_that_have_changed_places_are_found(split):
    receiver = Rank(**split.receiver)
    receiver.pages[[0, 1]] = receiver.pages[[1, 0]]

    assert verify(receiver, send(split))[1] is Kind.CHECKSUM_MISMATCH


@each_split
def test_a_sender_that_leaves_pages_out_makes_a_short_handoff(split):
    holds, share, (first, end) = split.senders[-1]
    short = Split(split.receiver, [*split.senders[:-1], (holds, share, (first, end - 1))])

    assert verify(Rank(**split.receiver), send(short))[1] is Kind.UNWRITTEN_PAGES


def test_a_sender_that_counts_fewer_tokens_makes_a_short_handoff():
    first, second = send(SPLITS["pipeline"])

    said = [first, dataclasses.replace(second, handoff=(STAMP.prompt.crc, 0, TOKENS - 1))]

    assert verify(Rank(), said)[1] is Kind.UNWRITTEN_PAGES


def test_a_part_of_another_handoff_leaves_nothing_verified():
    first, second = send(SPLITS["pipeline"])

    outcomes, violation = verify(Rank(), [first, dataclasses.replace(second, handoff=(1, 0, 9))])

    assert (set(outcomes.values()), violation) == ({"unsupported_parallelism"}, None)


def test_a_stale_state_of_one_stage_is_found():
    receiver = Rank()
    receiver.state[0] += 1

    assert verify(receiver, send(SPLITS["pipeline"]))[0]["state_checksum"] == "failed"


def test_a_fault_that_one_sender_has_found_fails_the_handoff():
    first, second = send(SPLITS["pipeline"])

    said = [first, dataclasses.replace(second, fault="foreign_page")]

    assert verify(Rank(), said)[1] is Kind.FOREIGN_PAGE


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda said: said[:1], "layout_differs"),
        (lambda said: [said[0], dataclasses.replace(said[1], kv=None)], "unsupported_parallelism"),
    ],
    ids=["layers are unaccounted for", "a sender does not hash"],
)
def test_parts_that_make_no_whole_are_skipped_and_raise_nothing(change, reason):
    outcomes, violation = verify(Rank(), change(send(SPLITS["pipeline"])))

    assert (outcomes["checksum"], violation) == (reason, None)


@pytest.mark.parametrize("text", [None, "", "Failed to send aux data", "kvwatch-part-2:{}"])
def test_any_other_text_is_no_part(text):
    assert parts.decode(text) is None
