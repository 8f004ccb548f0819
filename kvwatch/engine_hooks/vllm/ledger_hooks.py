"""Tells the ledger what the block pool and the scheduler do, and ends the requests it fails."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kvwatch.core.reports import FAILED, PASSED, Check
from kvwatch.detectors.ledger import rules, wrong_inputs
from kvwatch.detectors.ledger.block_inputs import BlockInputs, Plan
from kvwatch.detectors.ledger.ledger import Ledger
from kvwatch.detectors.ledger.page_table import HELD, READERS
from kvwatch.detectors.ledger.pool_ledger import PoolLedger
from kvwatch.detectors.ledger.rank_vote import GroupVote
from kvwatch.detectors.ledger.seals import default_sweep_pages
from kvwatch.detectors.ledger.sequences import SequenceState
from kvwatch.engine_hooks.runtime.hooks import Instead
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.vllm import passes
from kvwatch.engine_hooks.vllm.blocks import Blocks
from kvwatch.engine_hooks.vllm.record import RequestView
from kvwatch.engine_hooks.vllm.request_hooks import Endings
from kvwatch.engine_hooks.vllm.workers import Asked, RemoteBytes, Workers, joined

_NO_PAGES = np.zeros(0, dtype=np.int64)


@dataclass(slots=True)
class _Step:
    scheduled: Any
    views: list[RequestView]
    plan: Plan | None = None
    asked: Asked | None = None
    sealed: list[tuple[torch.Tensor, Callable[[torch.Tensor], None]]] = field(default_factory=list)


class LedgerHooks:
    """After an error of theirs they `end`, as the ledger's entries may then be wrong."""

    def __init__(
        self,
        scheduler: Any,
        workers: Workers,
        endings: Endings,
        reporter: Reporter,
        *,
        sweep_pages: int | None,
        end: Callable[[], None],
    ) -> None:
        self._scheduler, self._workers, self._endings = scheduler, workers, endings
        self._reporter, self._end = reporter, end
        self._blocks = blocks = Blocks(scheduler)
        self._bytes = RemoteBytes()
        device = torch.device(scheduler.vllm_config.device_config.device_type)
        self.kv = kv = PoolLedger(
            blocks,
            self._bytes if workers.runs(Check.SEALS) else None,
            reporter,
            sweep_pages=sweep_pages or default_sweep_pages(device, blocks.spec.page_size),
            scrubs=False,
        )
        if kv.seals:  # the table that it would read is the hooks' own
            kv.seals.are_inputs_checked = True
        self._ledger = Ledger([kv], GroupVote(), reporter, hands_off=False)
        self._inputs = BlockInputs(kv.tracker) if workers.runs(Check.INPUTS) else None
        self._held, self._readers = (kv.tracker.table.columns[c].numpy() for c in (HELD, READERS))
        self.views: dict[str, RequestView] = {}
        self._prefilling: set[RequestView] = set()
        self._steps = collections.deque[_Step]()
        # What has happened since the ledger was last told.
        self._allocated: list[Any] = []
        self._reserved: list[tuple[Any, int]] = []
        self._freeing: list[Any] = []
        self._failing: list[Any] = []

    def failed(self, _hook: str) -> None:
        self._ledger.give_up()
        self._end()

    # The block pool

    def after_allocate(self, blocks: list[Any], *_: Any, **__: Any) -> None:
        self._allocated += blocks

    def _enter_allocated(self) -> None:
        """Those that were still held have been evicted from the prefix cache."""
        if self._allocated:
            ids = np.array([block.block_id for block in self._allocated])
            self._allocated = []
            if len(evicted := ids[self._held[ids] > 0]):
                self.kv.freed(torch.from_numpy(evicted))
            self.kv.allocated(torch.from_numpy(ids))
            self.kv.tracker.flush_pending()

    def before_free(self, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> Instead:
        blocks = self._freeing = list(ordered_blocks)
        return Instead(lambda free: free(blocks, *args, **kwargs))

    def after_free(self, *_: Any, **__: Any) -> None:
        idle = {b.block_id: b for b in self._freeing if b.ref_cnt <= 0 and not b.is_null}
        if not idle or self.kv.is_containing:
            return
        self._enter_allocated()
        self.kv.tracker.flush_pending()
        ids = np.array([*idle])
        is_read = self._readers[ids] > 0
        is_twice = np.array([block.ref_cnt < 0 for block in idle.values()])
        is_void = (
            np.array([block.block_hash is None for block in idle.values()]) | is_read | is_twice
        )
        self.kv.freed(torch.from_numpy(ids[is_void & (self._held[ids] > 0)]))
        self.kv.freed(torch.from_numpy(ids[is_twice]))
        if is_read.any() or is_twice.any():
            # vLLM may hand the block out before the next result, or die of its count.
            self._diagnose()
            if self._reporter.blocks:
                self._scheduler.kv_cache_manager.evict_blocks(set(ids[is_void].tolist()))
                self._blocks.recount()

    def _diagnose(self) -> None:
        """The ledger is on the host, so what it has flagged is known at once."""
        self.kv.submit_flags(self._ledger.step)
        self.kv.collect_flags(self._ledger.step)

    def after_clear(self, is_cleared: bool, *_: Any, **__: Any) -> None:
        if is_cleared:
            self._allocated, self._bytes.wanted = [], []
            self.kv.cleared()

    # Requests

    def before_release(self, request: Any, *_: Any, **__: Any) -> None:
        if (view := self.views.pop(request.request_id, None)) is None:
            return
        self._enter_allocated()
        self._prefilling.discard(view)
        if request.status.name == "RUNNING":  # it is being preempted
            self._evict_uncomputed(request)
        if state := self.kv.tracker.states.get(view):
            self._settle_with(state)
        self._ledger.releasing(view)
        self._blocks.leave(view)
        view.is_released = True
        if self._inputs:
            outcome = (
                FAILED if state and state.spoilt_from is not None else view.unchecked or PASSED
            )
            self._reporter.count_checks({Check.INPUTS: view.exemption or outcome})

    before_release_later = before_release

    def _evict_uncomputed(self, request: Any) -> None:
        """By priority, vLLM may preempt a request that it has scheduled in the same step.

        It has then cached blocks that no pass will write, and which hold other requests' KV.
        """
        manager, size = self._scheduler.kv_cache_manager, self._blocks.spec.page_size
        (blocks,) = manager.get_blocks(request.request_id).blocks
        uncomputed = blocks[request.num_computed_tokens // size :]
        manager.evict_blocks({block.block_id for block in uncomputed if block.block_hash})

    def _settle_with(self, state: SequenceState) -> None:
        """For a request that the ledger's next vote will not reach.

        The output of a preempted one's steps in flight would still go to its client.
        """
        if state.violation and state.failed is None and isinstance(view := state.seq, RequestView):
            self.kv.report(state, blocked=not view.request.is_finished())
            if self._reporter.blocks:
                self.kv.fail(view, state.violation.kind)
                self.kv.wants_purge = True
                self._fail(view.request)

    def _fail(self, request: Any) -> None:
        self._failing.append(request)
        self._evict(request)

    def _evict(self, request: Any) -> None:
        manager = self._scheduler.kv_cache_manager
        manager.evict_blocks(set(manager.get_block_ids(request.request_id)[0]))

    def after_reserve(self, _result: Any, request: Any, _blocks: Any, loaded: int) -> None:
        if loaded:
            self._reserved.append((request, loaded))

    def before_transferred(self, transfers: Any) -> None:
        for request_id in {*(transfers.finished_recving or ())} - transfers.failed_recving:
            (block_ids,) = self._scheduler.kv_cache_manager.get_block_ids(request_id)
            if request_id in self.views and transfers.invalid_block_ids.isdisjoint(block_ids):
                self.kv.filled(self.views[request_id])

    def _admit(self, request: Any, block_ids: list[int]) -> RequestView:
        view = self.views.get(request.request_id) or RequestView(request, self._fail)
        self.views[request.request_id], view.prefill_end = view, len(view.tokens)
        self._blocks.enter(view, block_ids, anew=True)
        return view

    # Steps

    def after_schedule(self, scheduled: Any, *_: Any, **__: Any) -> None:
        allocated = self._allocated
        self._enter_allocated()
        scheduler, going_on = self._scheduler, scheduled.scheduled_cached_reqs
        as_reserved = set()
        for new in scheduled.scheduled_new_reqs:
            if (view := self.views.get(new.req_id)) and self._blocks.lists(view, new.block_ids[0]):
                as_reserved.add(view)
            self._prefilling.add(self._admit(scheduler.requests[new.req_id], new.block_ids[0]))
        for request_id, more in zip(going_on.req_ids, going_on.new_block_ids, strict=True):
            if more:
                self._blocks.enter(self.views[request_id], more[0], anew=False)
        step = _Step(scheduled, [*map(self.views.__getitem__, scheduled.num_scheduled_tokens)])
        self._steps.append(step)
        if step.views:
            self._enter_pass(step, [*scheduled.num_scheduled_tokens.values()], as_reserved)
        unshared = {block.block_id for block in allocated if block.ref_cnt == 1}
        for new in scheduled.scheduled_new_reqs:
            self._check_hit(self.views[new.req_id], new.num_computed_tokens, unshared)
        for request, loaded in self._reserved:
            view = self._admit(
                request, scheduler.kv_cache_manager.get_block_ids(request.request_id)[0]
            )
            self.kv.reserved(view, view.allocated_tokens - loaded, view.allocated_tokens)
            self._check_hit(view, view.allocated_tokens - loaded, unshared)
        self._reserved.clear()

    def _check_hit(self, view: RequestView, cached: int, unshared: set[int]) -> None:
        """A block that is new in this step is a hit only if another request is about to fill it."""
        if not (cached and (state := self.kv.tracker.states.get(view))):
            return
        size = self._blocks.spec.page_size
        (block_ids,) = self._scheduler.kv_cache_manager.get_block_ids(view.request.request_id)
        if unwritten := unshared.intersection(block_ids[: cached // size]):
            first = min(map(block_ids.index, unwritten)) * size
            self.kv.accuse(view, rules.hits_new_pages(range(first, cached)))
            wrong_inputs.spoil(self.kv.tracker, state, first)

    def _enter_pass(self, step: _Step, counts: list[int], as_reserved: set[RequestView]) -> None:
        """Those that decode come first, as a prompt may hit a block that they fill in this pass."""
        views, states, prefilling = step.views, self.kv.tracker.states, self._prefilling
        ends = [view.request.num_computed_tokens for view in views]
        prompts = [at for at, view in enumerate(views) if view in prefilling] if prefilling else []
        decoding = [view for view in views if view not in prefilling] if prompts else views
        firsts = {at: self._first_new(views[at], ends[at] - counts[at]) for at in prompts}
        # One that a handoff has filled to its end is bound already.
        taking = [at for at in prompts if firsts[at] < ends[at] or views[at] not in as_reserved]
        if decoding or not taking:
            lengths = [view.request.num_computed_tokens for view in decoding] if prompts else ends
            self._ledger.decode(decoding, lengths)
        if taking:
            starts, new = [firsts[at] for at in taking], [ends[at] - firsts[at] for at in taking]
            self._ledger.extend([*(views[at] for at in taking), *decoding], starts, new)
        for view in [views[at] for at in prompts if ends[at] >= views[at].prefill_end]:
            prefilling.remove(view)
            # The workers hash behind the pass, so the prompt is sealed as it leaves that.
            self.kv.verified(view)
        if self._inputs:
            tokens = np.array(counts)
            step.plan = self._inputs.plan([*map(states.get, views)], ends - tokens, tokens, prompts)

    def _first_new(self, view: RequestView, start: int) -> int:
        """After a handoff, vLLM computes the prompt's last token again in the block that has it."""
        if (state := self.kv.tracker.states.get(view)) is None:
            return start
        if start > state.written and (unwritten := rules.starts_unwritten(state)):
            self.kv.accuse(view, unwritten)
        return max(start, state.written)

    def after_execute(self, _result: Any, scheduled: Any, *_: Any, **__: Any) -> None:
        if not scheduled.total_num_scheduled_tokens:
            self.after_sample()

    def after_sample(self, *_: Any, **__: Any) -> None:
        """vLLM schedules no other step between a pass and its sampling."""
        if self._steps:
            self._ask(self._steps[-1])

    def _ask(self, step: _Step) -> None:
        if step.asked or not (step.plan or self._bytes.wanted) or self._workers.is_asleep:
            return
        step.sealed, self._bytes.wanted = self._bytes.wanted, []
        sealed = (
            torch.cat([pages for pages, _ in step.sealed]).numpy() if step.sealed else _NO_PAGES
        )
        step.asked = self._workers.ask("step", sealed)

    def before_result(self, scheduled: Any, *_: Any, **__: Any) -> None:
        step, kv = self._steps.popleft(), self.kv
        if step.scheduled is not scheduled:
            raise ValueError("the results do not come in the order of the steps")
        replies = self._workers.replies(step.asked) if step.asked else []
        if step.sealed:
            digests = torch.from_numpy(joined(replies, 0))
            parts = torch.split(digests, [len(pages) for pages, _ in step.sealed])
            for (_pages, then), part in zip(step.sealed, parts, strict=True):
                then(part)
        if step.plan and self._inputs:
            planned = (scheduled.num_scheduled_tokens, step.views, step.plan)
            for state in passes.judge(self._inputs, self._workers, *planned, replies):
                if state.seq not in kv.tracker.states:
                    self._settle_with(state)
        self._diagnose()
        if kv.tracker.violators or kv.wants_purge or kv.is_containing or self._failing:
            self._enact()

    def _enact(self) -> None:
        """A request may be at fault though it is not in the step, as one that awaits its blocks."""
        tracker = self.kv.tracker
        for view in [view for view in tracker.violators if not view.is_running]:
            self._settle_with(tracker.states[view])
        self._ledger.end_step(self._ledger.step, [*tracker.violators])
        failing, self._failing = self._failing, []
        self._endings.end([request.request_id for request in failing])
        self._ledger.settle()
