"""What the hooks keep on each request, which is also how the detectors see it."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import numpy as np

from kvwatch.detectors.handoff.prompts import Prompt
from kvwatch.detectors.interface import Int64s

_Media = Sequence[tuple[range, int]]


def _hash_of(item: Any) -> int:
    identity = getattr(item, "identity", None)  # 1.0
    return int.from_bytes(identity, "big") if isinstance(identity, bytes) else item.hash


class RequestView:
    tenant: str | None = None
    identity: tuple[object, ...] = ()
    # What the hooks have added to its key in the prefix cache.
    key_suffix = ""
    prompt: Prompt | None = None
    # How many latches had cut all requests off when it was admitted.
    cuts: int | None = None
    # On decode: the positions that prefill is to fill, and what has become of that.
    reserved: range | None = None
    # While prefill may be writing to them.
    open_receiver: Any = None
    first_token: int | None = None
    is_aborted = has_bad_handoff = False
    _media: _Media | None = ()

    def __init__(self, req: Any) -> None:
        self.id = str(req.rid)
        # Weak, so that a long prompt is freed with its request and not by a later collection.
        self.req: Any = weakref.ref(req)

    @property
    def exemption(self) -> str | None:
        req = self.req()
        if req.beam_group is not None:
            return "beam_search"
        if req.session is not None and req.session.streaming:
            return "streaming_session"
        return None if self.identity else "not_seen_arriving"

    @property
    def prompt_tokens(self) -> int:
        return len(self.req().origin_input_ids)

    @property
    def output_tokens(self) -> int:
        return len(self.req().output_ids)

    @property
    def committed_tokens(self) -> int:
        return int(self.req().kv.kv_committed_len)

    @property
    def allocated_tokens(self) -> int:
        return int(self.req().kv.kv_allocated_len)

    @property
    def is_running(self) -> bool:
        return not (self.req().finished() or self.req().is_retracted)

    @property
    def media(self) -> _Media | None:
        """Kept, as the engine drops them before it releases the request."""
        req = self.req()
        if req.multimodal_inputs is not None and self._media == ():
            items = req.multimodal_inputs.mm_items
            # A session moves them about in its prompt.
            is_known = req.session is None and all(i.offsets and _hash_of(i) for i in items)
            spans = ((range(a, b + 1), _hash_of(i)) for i in items for a, b in i.offsets)
            self._media = [*spans] if is_known else None
        return self._media

    def token_ids(self, first: int = 0, end: int | None = None) -> Int64s:
        prompt, output = self.req().origin_input_ids, self.req().output_ids
        count = len(prompt)
        rest = slice(max(0, first - count), None if end is None else max(0, end - count))
        parts = (prompt[first:end], output[rest])
        return np.concatenate([np.asarray(ids, dtype=np.int64) for ids in parts])

    def fail(self, message: str) -> None:
        from sglang.srt.managers.schedule_batch import FINISH_ABORT

        self.req().to_finish = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR)


def record_of(req: Any) -> RequestView:
    record: RequestView | None = getattr(req, "_kvwatch", None)
    # A copy of a request has its original's record.
    if record is None or record.req() is not req:
        record = req._kvwatch = RequestView(req)
    return record


@dataclass(slots=True)
class Views(Sequence[RequestView]):
    """Of a batch's requests, of which a quiet step touches hardly any."""

    reqs: Sequence[Any]

    def __len__(self) -> int:
        return len(self.reqs)

    def __getitem__(self, place: Any) -> Any:
        return record_of(self.reqs[place])

    def __iter__(self) -> Iterator[RequestView]:
        return map(record_of, self.reqs)
