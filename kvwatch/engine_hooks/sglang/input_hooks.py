"""Shows the ledger what the model is given in each forward pass, and what its sampler returns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvwatch.detectors.interface import Due, Given
from kvwatch.detectors.ledger.inputs import NOT_SEEN, Inputs
from kvwatch.detectors.ledger.pool_ledger import PoolLedger

_Methods = list[tuple[Any, str]]


def _runner(scheduler: Any) -> Any:
    """The target model's. A draft model's mistakes only cost speed."""
    return scheduler.tp_worker.model_runner


def _calls_model_whole(scheduler: Any) -> bool:
    """A graph replays the model without calling it, and context parallelism gives it a part."""
    runner = _runner(scheduler)
    graphs = (runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner)
    is_eager = all(graph is None or type(graph).__name__ == "EagerRunner" for graph in graphs)
    return is_eager and scheduler.attn_cp_group.world_size == 1


def workers(scheduler: Any) -> _Methods:
    return [(scheduler.model_worker, "forward_batch_generation")]


def runners(scheduler: Any) -> _Methods:
    """Where the decode graphs are hooked, only the passes that replay none of them."""
    method = "_prepare_eager_forward_batch" if graphs(scheduler) else "_forward_raw"
    return [(_runner(scheduler), method)]


def graphs(scheduler: Any) -> _Methods:
    """By their class, as the engine may capture them anew."""
    graph = _runner(scheduler).decode_cuda_graph_runner
    is_known = type(graph).__name__ == "DecodeCudaGraphRunner"
    return [(type(graph.backend), "replay")] if is_known else []


def models(scheduler: Any) -> _Methods:
    return [(_runner(scheduler).model, "forward")] if _calls_model_whole(scheduler) else []


def samplers(scheduler: Any) -> _Methods:
    """In a pipeline, the stage that samples has voted before the result comes round."""
    runner = _runner(scheduler)
    sampler = getattr(runner, "sampling_pipeline", runner).sampler  # 1.0
    return [(sampler, "forward")] if scheduler.pp_group.world_size == 1 else []


def due(reqs: Sequence[Any], result: Any = None) -> Due:
    sampled = getattr(result, "next_token_ids", None)
    if copied := getattr(result, "copy_done", None):
        copied.synchronize()  # as the engine is about to
    rows, lengths, last_tokens = [], [], []
    for req in reqs:
        row, output = req.kv.req_pool_idx, req.output_ids
        rows.append(-1 if row is None else row)
        lengths.append(len(req.origin_input_ids) + len(output))
        last_tokens.append(output[-1] if output else 0)
    sampled = sampled.tolist() if isinstance(sampled, torch.Tensor) else None
    return Due(rows=rows, lengths=lengths, last_tokens=last_tokens, sampled=sampled)


def _plain(numbers: torch.Tensor) -> torch.Tensor:
    is_plain = numbers.dtype is torch.int64 and numbers.is_contiguous()
    return numbers if is_plain else numbers.long().contiguous()


class InputHooks:
    def __init__(
        self, scheduler: Any, kv: PoolLedger, end_ledger: Callable[[], None], *, has_trees: bool
    ) -> None:
        self._kv, self._end_ledger, self._has_trees = kv, end_ledger, has_trees
        self._inputs = kv.inputs = Inputs(kv.tracker)
        self._runner, self._waits_for_model = _runner(scheduler), _calls_model_whole(scheduler)
        # An idle rank of DP attention runs passes too, for no request.
        self._is_planned = False
        # From a launch until its inputs have been seen.
        self._is_due = False

    def failed(self, _hook: str) -> None:
        self._end_ledger()

    def before_launch(self, _scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._is_due = batch.forward_mode.is_decode() or batch.forward_mode.is_extend()
        self._is_planned = self._is_due
        if self._is_due and getattr(batch, "beam_tail", None) is not None:
            self._is_due = False
            self._inputs.given("beam_search")

    def before_run_runner(self, _runner: Any, forward_batch: Any, *_: Any, **__: Any) -> None:
        if not self._waits_for_model:
            self._see(forward_batch.input_ids, forward_batch.positions, forward_batch)

    def before_run_model(self, _model: Any, *given: Any, **_: Any) -> None:
        self._see(*given[:3])

    def before_run_graph(self, backend: Any, _key: Any, batch: Any, *_: Any, **__: Any) -> None:
        """It reads buffers of its own. Attention was planned from the batch's rows and lengths."""
        graph = self._runner.decode_cuda_graph_runner
        if backend is graph.backend:
            own, padded = graph.buffers, graph.bs * graph.captured_req_width
            self._see(own.input_ids, own.positions, batch, own.out_cache_loc[:padded])

    def _see(
        self, token_ids: Any = None, positions: Any = None, batch: Any = None, slots: Any = None
    ) -> None:
        if not self._is_due:
            return
        self._is_due = False
        if token_ids is None or positions is None or batch is None:
            self._inputs.given(NOT_SEEN)
            return
        verifies = batch.forward_mode.is_target_verify()
        given = Given(
            rows=_plain(batch.req_pool_indices),
            lengths=_plain(batch.seq_lens),
            token_ids=_plain(token_ids),
            positions=_plain(positions),
            slots=_plain(batch.out_cache_loc if slots is None else slots),
            drafts=batch.spec_info.draft_token_num if verifies else 0,
            is_tree=verifies and self._has_trees,
        )
        self._inputs.given(given)

    def after_draw(self, token_ids: Any, *_: Any, **__: Any) -> None:
        if self._is_planned:
            self._inputs.drawn(token_ids)

    def after_run_worker(self, *_: Any, **__: Any) -> None:
        if self._kv.unacknowledged:
            self._kv.unacknowledged.after_pass()

    def after_launch(self, *_: Any, **__: Any) -> None:
        self._inputs.launched()

    after_launch_stage = after_launch
