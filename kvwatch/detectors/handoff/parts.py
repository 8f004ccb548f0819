"""The checksum of a handoff whose two sides are split differently, by layer, position or head.

Each sender hashes what the receiver gets from it, keyed by where that lies on the receiver. The
sums add up to the one that the receiver finds in its own pages.
"""

import collections
import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kvwatch.core.findings import Kind
from kvwatch.core.stamp import Checksum, Stamp
from kvwatch.detectors.device import checksum
from kvwatch.detectors.device.checksum import Span
from kvwatch.detectors.handoff.buffers import HandoffBuffers, StateIds, layout_of
from kvwatch.detectors.interface import Ids, Int64s

# Raise its number when a part's fields, or what they mean, change.
_TAG = "kvwatch-part-1:"
_MOST_HEADS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Share:
    """What one sender has for one receiver."""

    stage: int = 0
    # Where ranks take turns with the positions.
    turn: int = 0
    # The first head as the sender counts, the first as the receiver does, and how many.
    # None where pages are copied whole.
    heads: tuple[int, int, int] | None = None
    # The receiver holds every so many tokens, from this one on.
    every: int = 1
    offset: int = 0
    has_kv: bool = True
    has_state: bool = True


@dataclass(frozen=True, kw_only=True)
class Part:
    share: Share
    # The prompt's hash, and the handoff's first position and length.
    handoff: tuple[int, int, int]
    full: bool
    fault: str | None = None
    pages: int
    # By buffers' kind: the bytes of a word, those of what was hashed as a page, and their count.
    shapes: dict[str, tuple[int, int, int]]
    kv: int | None
    state: int | None

    def encode(self) -> str:
        return _TAG + json.dumps(dataclasses.asdict(self))


def decode(text: str | None) -> Part | None:
    if not (text and text.startswith(_TAG)):
        return None
    fields = json.loads(text.removeprefix(_TAG))
    return Part(**fields | {"share": Share(**fields["share"])})


def hash_part(
    buffers: HandoffBuffers | None,
    share: Share,
    stamp: Stamp,
    chunks: Mapping[int, Ids],
    state: StateIds,
) -> Part:
    """`chunks` has the pages that were sent, by the place of the first. It waits for the sums."""
    none = np.zeros(0, dtype=np.int64)
    places = np.concatenate([none, *(np.arange(at, at + len(ids)) for at, ids in chunks.items())])
    pages = np.concatenate([none, *map(np.asarray, chunks.values())])
    sums: list[int | None] = [None, None]
    shapes = {}
    if buffers:
        kv = (
            _kv_spans(buffers, share, stamp, pages, places, is_dense=True) if share.has_kv else None
        )
        states = _state_spans(buffers, state) if share.has_state else None
        for place, spans in enumerate((kv, states)):
            if spans is not None:
                sums[place] = buffers.checksum(spans, stamp.prompt, full=stamp.full).wait()
        shapes = _kv_shape(kv or [], share) | _state_shapes(buffers, states or [])
    return Part(
        share=share,
        handoff=_handoff(stamp),
        full=stamp.full,
        pages=len(pages),
        shapes=shapes,
        kv=sums[0],
        state=sums[1],
    )


class Whole:
    """A receiver's parts, one from each of its senders."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._parts = list(parts)

    def is_of(self, stamp: Stamp) -> bool:
        return all(tuple(part.handoff[:2]) == _handoff(stamp)[:2] for part in self._parts)

    def complete(self, stamp: Stamp, page_size: int) -> Stamp:
        """What one sender's stamp would have said, had it sent everything."""
        faults = [stamp.fault, *(Kind(part.fault) for part in self._parts if part.fault)]
        stamp = dataclasses.replace(stamp, fault=next(filter(None, faults), None))
        senders = [part for part in self._parts if part.share.has_kv]
        # Several ranks may hold, and send, the same heads.
        unique = {(p.share.stage, p.share.turn, _first_head(p.share)): p for p in senders}
        sent = collections.Counter[tuple[int, int]]()
        for (stage, _, head), part in unique.items():
            sent[stage, head] += part.pages
        tokens = min([stamp.tokens, *(part.handoff[2] for part in self._parts)])
        if (pages := min([stamp.pages, *sent.values()])) < stamp.pages:
            tokens = min(tokens, pages * page_size // senders[0].share.every)
        if (pages, tokens) != (stamp.pages, stamp.tokens):
            return dataclasses.replace(stamp, pages=pages, tokens=tokens)
        agree = all(
            p.kv is not None
            and (p.full, p.handoff[2]) == (senders[0].full, tokens)
            and p.kv == unique[p.share.stage, p.share.turn, _first_head(p.share)].kv
            for p in senders
        )
        if not (senders and agree and set(sent.values()) == {stamp.pages}):
            return stamp
        first_turn = [part for part in unique.values() if not part.share.turn]
        total = sum(part.kv or 0 for part in unique.values())
        kv = checksum.finish(_layout([_only(p.shapes, is_kv=True) for p in first_turn]), total)
        return dataclasses.replace(
            stamp, kv=kv, state=self._state(), full=senders[0].full, unhashed=None
        )

    def _state(self) -> Checksum | None:
        stages = {part.share.stage: part for part in self._parts if not part.share.turn}.values()
        shapes = [_only(part.shapes, is_kv=False) for part in stages]
        if any(part.state is None for part in stages) or not any(shapes):
            return None
        return checksum.finish(_layout(shapes), sum(part.state or 0 for part in stages))

    def kv_spans(
        self, buffers: HandoffBuffers, stamp: Stamp, offered: Ids
    ) -> tuple[int, list[Span]]:
        """The receiver's layout, and what it is to hash."""
        share = next(part.share for part in self._parts if part.share.has_kv)
        if share.heads:
            share = dataclasses.replace(share, heads=(0, 0, buffers.heads or 0))
        pages = np.asarray(offered, dtype=np.int64)
        spans = _kv_spans(buffers, share, stamp, pages, np.arange(len(pages)), is_dense=False) or []
        fits = len(pages) == -(-stamp.pages // share.every)
        return _layout([_kv_shape(spans, share)]) if fits else 0, spans

    @staticmethod
    def state_spans(buffers: HandoffBuffers, offered: StateIds) -> tuple[int, list[Span]]:
        spans = _state_spans(buffers, offered)
        return _layout([_state_shapes(buffers, spans)]), spans


def _handoff(stamp: Stamp) -> tuple[int, int, int]:
    return stamp.prompt.crc, stamp.start, stamp.tokens


def _first_head(share: Share) -> int:
    return share.heads[1] if share.heads else 0


def _kv_spans(
    buffers: HandoffBuffers,
    share: Share,
    stamp: Stamp,
    pages: Int64s,
    places: Int64s,
    *,
    is_dense: bool,
) -> list[Span] | None:
    """A page that `is_dense` holds every token of its stretch, and not only the receiver's."""
    if share.heads is None:
        return [Span(buffers.kv, buffers.kv.buffers.bounded(pages), places, is_part=True)]
    if buffers.by_head is None or buffers.heads is None:
        return None
    size, (own_head, their_head, count) = buffers.page_size, share.heads
    tokens = np.arange((share.offset - stamp.start) % share.every, stamp.tokens, share.every)
    if not stamp.full:
        # One token of each of the sender's pages, and the last.
        stride = max(1, size // share.every)
        tokens = np.union1d(tokens[stamp.prompt.crc % stride :: stride], tokens[-1:])
    rows = tokens if is_dense else tokens // share.every
    page_at = np.full(max(-(-stamp.tokens // size), places.max(initial=0) + 1), -1)
    page_at[places] = pages
    is_here = page_at[rows // size] >= 0
    slots, heads = (page_at[rows // size] * size + rows % size)[is_here], np.arange(count)
    units = buffers.by_head.buffers.bounded(slots[:, None] * buffers.heads + own_head + heads)
    keys = tokens[is_here, None] * _MOST_HEADS + their_head + heads
    return [Span(buffers.by_head, units, keys.reshape(-1), is_part=True)]


def _state_spans(buffers: HandoffBuffers, state: StateIds) -> list[Span]:
    def kind(span: Span) -> int:
        return zlib.crc32(buffers.states[span.digester].kind.encode()) << 30

    return [
        dataclasses.replace(span, places=span.places + kind(span), is_part=True)
        for span in buffers.state_spans(state)
    ]


_Shapes = dict[str, tuple[int, int, int]]


def _kv_shape(spans: Sequence[Span], share: Share) -> _Shapes:
    heads = share.heads[2] if share.heads else 1
    if not spans:
        return {}
    buffers = spans[0].digester.buffers
    return {"": (buffers.word_bytes, buffers.page_bytes * heads, bool(share.heads))}


def _state_shapes(buffers: HandoffBuffers, spans: Sequence[Span]) -> _Shapes:
    states = ((buffers.states[span.digester], len(span.pages)) for span in spans)
    return {s.kind: (s.buffers.word_bytes, s.buffers.page_bytes, pages) for s, pages in states}


def _only(shapes: _Shapes, *, is_kv: bool) -> _Shapes:
    return {kind: shape for kind, shape in shapes.items() if (kind == "") == is_kv}


def _layout(shapes: Iterable[_Shapes]) -> int:
    """Equal for the parts and the whole only if the parts' bytes add up to the whole's."""
    page_bytes = collections.Counter[tuple[str, int, int]]()
    for kind, (word_bytes, size, count) in (item for one in shapes for item in one.items()):
        page_bytes[kind, word_bytes, int(count)] += size
    return layout_of(sorted((+page_bytes).items()))
