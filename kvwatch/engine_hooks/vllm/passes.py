"""Holds each rank's copy of a pass's inputs against what was scheduled."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from kvwatch.detectors.device.block_passes import Seen
from kvwatch.detectors.interface import Int64s
from kvwatch.detectors.ledger.block_inputs import UNKNOWN_TOKEN, BlockInputs, Plan
from kvwatch.detectors.ledger.inputs import NOT_SEEN
from kvwatch.detectors.ledger.sequences import SequenceState
from kvwatch.engine_hooks.vllm.record import RequestView
from kvwatch.engine_hooks.vllm.worker import Reply
from kvwatch.engine_hooks.vllm.workers import Workers


def judge(
    inputs: BlockInputs,
    workers: Workers,
    scheduled: Mapping[str, int],
    views: Sequence[RequestView],
    plan: Plan,
    replies: Sequence[Reply],
) -> list[SequenceState]:
    """Returns those whose inputs were wrong. `scheduled` has their ids, in the plan's order."""
    request_ids, token_ids, judged, blamed = [*scheduled], _token_ids(views, plan), set(), []
    for rank, reply in enumerate(replies or [Reply()]):
        if (
            reply.inputs is not None
            and (reply.request_ids, reply.tokens) == (request_ids, len(token_ids))
            and inputs.is_as_planned(plan, token_ids, reply.inputs)
        ):
            continue
        places = {request_id: at for at, request_id in enumerate(reply.request_ids)}
        order = np.array([places.get(request_id, -1) for request_id in request_ids])
        if reply.inputs is None or order.min() < 0:
            for view in views:
                view.unchecked = NOT_SEEN
        elif (copy := (order.tobytes(), reply.inputs.tobytes())) not in judged:
            judged.add(copy)
            seen = Seen.of(reply.inputs, len(reply.request_ids), reply.tokens)
            entries = functools.partial(_entries, workers, rank, reply.number)
            blamed += inputs.judge(plan, token_ids, seen, order, entries)
    return blamed


def _entries(workers: Workers, rank: int, number: int, place: int) -> Int64s:
    found = workers.replies(workers.ask("entries", number, place))
    return next(iter(found[rank].arrays), np.zeros(0, dtype=np.int64))


def _token_ids(views: Sequence[RequestView], plan: Plan) -> Int64s:
    """By now the result before this one has given each request the token that it was to get."""
    starts = plan.starts.tolist()
    firsts = [
        view.tokens[start] if start < len(view.tokens) else UNKNOWN_TOKEN
        for view, start in zip(views, starts, strict=True)
    ]
    token_ids = np.array(firsts, dtype=np.int64)
    if len(plan.row_of) > len(views):
        token_ids, ends = token_ids[plan.row_of], plan.ends
        for at in np.flatnonzero(plan.counts > 1).tolist():
            if plan.states[at]:
                prompt = views[at].token_ids(starts[at], starts[at] + int(plan.counts[at]))
                token_ids[ends[at] - plan.counts[at] : ends[at]] = prompt
    return token_ids
