"""Builds the checks that one scheduler process can run, once the engine has its pools."""

import dataclasses
from typing import Any

import torch

from kvwatch.core.reports import ACTIVE, Check, EngineFacts
from kvwatch.core.stamp import Unhashed
from kvwatch.detectors.device.streams import InlineStream, side_stream
from kvwatch.detectors.handoff.buffers import HandoffBuffers
from kvwatch.detectors.handoff.receiver import HandoffReceiver
from kvwatch.detectors.handoff.sender import HandoffSender
from kvwatch.detectors.ledger.ledger import Ledger
from kvwatch.detectors.ledger.rank_vote import GroupVote
from kvwatch.engine_hooks.runtime import hooks
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import FULL, OFF, Settings
from kvwatch.engine_hooks.sglang import facts, memory, state_hooks, targets, transports
from kvwatch.engine_hooks.sglang.decode_hooks import DecodeHooks
from kvwatch.engine_hooks.sglang.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.sglang.input_hooks import InputHooks
from kvwatch.engine_hooks.sglang.ledger_hooks import LedgerHooks, StageHooks, VoteHooks
from kvwatch.engine_hooks.sglang.prefill_hooks import PrefillHooks
from kvwatch.engine_hooks.sglang.request_hooks import PromptHooks
from kvwatch.engine_hooks.sglang.tier_hooks import TierHooks, TierVoteHooks
from kvwatch.support import releases
from kvwatch.support.coverage import CHECKSUM_OFF, HOOK_ERROR, UNKNOWN_POOL, Coverage, Launch

# Whatever stands in the checksum's way, these leave the transport's worker to count the pages.
_WORKER_STILL_COUNTS = {ACTIVE, CHECKSUM_OFF, UNKNOWN_POOL, HOOK_ERROR}
_OF_THE_LEDGER = (
    *(Check.OWNERSHIP, Check.STATE_OWNERSHIP, Check.INPUTS, Check.SCRUB),
    *(Check.SEALS, Check.HOST_SEALS, Check.STORAGE_SEALS),
)
_RANKS_DIFFER = "ranks_differ"


class Checks:
    """Those of one role."""

    def __init__(
        self,
        scheduler: Any,
        launch: Launch,
        settings: Settings,
        reporter: Reporter,
        dispatcher: hooks.Dispatcher,
    ) -> None:
        self.ledger: Ledger | None = None
        self._scheduler, self._launch = scheduler, launch
        self._settings, self._reporter, self._dispatcher = settings, reporter, dispatcher
        self._parts: list[object] = []
        # They stop when the ledger does.
        self._entering: list[object] = []
        wanted = Coverage(
            launch=launch,
            checksum=settings.checksum != OFF,
            ledger=settings.ledger,
            scrub=settings.scrub,
            is_provisional=reporter.is_provisional,
        )
        for check, state in wanted.checks().items():
            if state == ACTIVE or (check is Check.CHECKSUM and state in _WORKER_STILL_COUNTS):
                self._attach(check)
        self.states = dataclasses.replace(wanted, lacks_hook=self.lacks_hook).checks()

    def lacks_hook(self, check: Check) -> bool:
        return hooks.lacks(targets.HOOKS.values(), self._reporter.hooks, self._launch.role, check)

    def add(self, *parts: object) -> None:
        self._parts += parts
        self._dispatcher.add(*parts)

    def close(self) -> None:
        self._dispatcher.remove(*self._parts)

    def _attach(self, check: Check) -> None:
        """Wraps the methods of objects that exist only once the engine is built."""
        role, release = self._launch.role, self._launch.release or ""
        for name, hook in targets.HOOKS.items():
            is_due = hook.serves(role, check) and not releases.is_before(release, hook.since)
            if is_due and not isinstance(hook.target, str):
                try:
                    wrapper, found = self._dispatcher.wrapper(name), hook.target(self._scheduler)
                    wrapped = [targets.wrap(*method, wrapper) for method in found]
                except (AttributeError, ImportError):
                    wrapped = [False]
                if wrapped:
                    self._reporter.hooks[name] = all(wrapped)

    def _agreed(self, is_ready: bool) -> GroupVote | None:
        """The attention group's vote, unless a rank of any stage will not take part."""
        ranks = GroupVote(*facts.attention_groups(self._scheduler))
        stages = GroupVote(*facts.stage_groups(self._scheduler))
        return ranks if stages.all_ready(ranks.all_ready(is_ready)) else None

    # The ledger

    def open_ledger(self) -> None:
        scheduler, reporter, pool, kv = self._scheduler, self._reporter, None, None
        try:
            if self.states[Check.OWNERSHIP] == ACTIVE:
                pool, sweep_pages = memory.KvPool(scheduler), self._settings.sweep_pages
                kv = memory.open_ledger(scheduler, pool, self.states, sweep_pages, reporter)
        except Exception as error:
            reporter.hook_failed("ledger", error)
            self._lose_ledger(HOOK_ERROR)
        # A provisional ledger fails nothing, so it needs no vote.
        ranks: GroupVote | None = GroupVote()
        if self._launch.release and not reporter.is_provisional:
            ranks = self._agreed(kv is not None)
        if not (pool and kv):
            return
        if ranks is None:
            reporter.blind("the ledger is off, as another rank of this group cannot run it")
            self._lose_ledger(_RANKS_DIFFER)
            return
        ledger = self.ledger = Ledger(
            [kv], ranks, reporter, hands_off=self._launch.role == "prefill"
        )
        given = (scheduler, ledger, self.end_ledger)
        self._entering = [LedgerHooks(*given)]
        try:
            if self._launch.has_host_cache or self._launch.offloads:
                self.add(TierVoteHooks(ledger, pool))
                self._entering.append(TierHooks(scheduler, ledger, pool, reporter, self.end_ledger))
            if self.states[Check.INPUTS] == ACTIVE:
                trees = self._launch.drafts_trees
                self._entering.append(InputHooks(scheduler, kv, self.end_ledger, has_trees=trees))
            if self.states.get(Check.STATE_OWNERSHIP) == ACTIVE:
                part = state_hooks.hooks_for(scheduler)
                self._entering.append(part(scheduler, ledger, reporter, self.end_ledger))
        except Exception as error:
            reporter.hook_failed("ledger", error)
            self.end_ledger()
        stages = [StageHooks(*given) for _ in memory.stages(scheduler)]
        self.add(VoteHooks(*given), *self._entering, *stages)

    def end_ledger(self) -> None:
        if self.ledger and not self.ledger.is_broken:
            self.ledger.give_up()
            self._dispatcher.remove(*self._entering)
            self._entering = []
            self._lose_ledger(HOOK_ERROR)
            self.publish()

    def _lose_ledger(self, reason: str) -> None:
        self.states |= {c: reason for c in _OF_THE_LEDGER if self.states.get(c) == ACTIVE}

    def publish(self) -> None:
        self._reporter.coverage = {check.value: state for check, state in self.states.items()}

    # Handoffs

    def guard_handoffs(self, known: EngineFacts, *, is_pool_used: bool) -> None:
        scheduler, states, reporter = self._scheduler, self.states, self._reporter
        stage_ranks = None
        if known.role == "decode" and self._launch.splits("pp_size") and not self._launch.is_old:
            is_ready = states[Check.LENGTH] == states[Check.HANDOFF_BLOCKING] == ACTIVE
            if (stage_ranks := self._agreed(is_ready)) is None and is_ready:
                states[Check.HANDOFF_BLOCKING] = _RANKS_DIFFER
        if states[Check.LENGTH] != ACTIVE:
            return
        buffers, with_draft, on_host = self._open_buffers()
        checksum, metadata = states[Check.CHECKSUM], scheduler.disagg_metadata_buffers
        page_size = int(scheduler.token_to_kv_pool_allocator.page_size)
        ledger = self.ledger.pools[memory.KV] if self.ledger else None
        self.add(PromptHooks())
        if known.role == "prefill":
            sender = HandoffSender(
                page_size=page_size,
                input_limit=known.input_limit,
                auto_truncate=self._launch.has("allow_auto_truncate"),
                buffers=buffers or Unhashed.__members__.get(checksum.upper(), Unhashed.HOOK_ERROR),
                full=self._settings.checksum == FULL,
                ledger=ledger,
                sink=reporter,
                is_provisional=reporter.is_provisional,
            )
            counts = checksum in _WORKER_STILL_COUNTS
            self.add(PrefillHooks(sender, metadata, follows_worker=counts))
            return
        zeroed = with_draft if states[Check.FAKE_TRANSFER] == ACTIVE else None
        fakes = FakeTransfers(zeroed, metadata, lambda: memory.wait_for_forward(scheduler))
        fakes.pool_used = is_pool_used
        receiver = HandoffReceiver(
            page_size=page_size,
            buffers=buffers if buffers and checksum == ACTIVE else checksum,
            host_buffers=on_host,
            may_block=states[Check.HANDOFF_BLOCKING] == ACTIVE,
            ledger=ledger,
            sink=reporter,
        )
        self.add(DecodeHooks(receiver, fakes, reporter, self.end_ledger, stage_ranks))

    def _open_buffers(self) -> tuple[HandoffBuffers | None, ...]:
        """The target model's, all, and the host's. One role may lack a draft, so none is hashed."""
        scheduler, states, on_host = self._scheduler, self.states, None
        users = [c for c in (Check.CHECKSUM, Check.FAKE_TRANSFER) if states.get(c) == ACTIVE]
        if not users:
            return None, None, None
        try:
            manager, draft = transports.kv_manager(scheduler), transports.draft_pool(scheduler)
            device = scheduler.req_to_token_pool.req_to_token.device
            heads = transports.heads_of(scheduler.token_to_kv_pool_allocator.get_kvcache(), manager)
            given = (manager.kv_args, device, side_stream(device))
            buffers = transports.handoff_buffers(*given, without=draft, heads=heads)
            buffers.warm_up()
            whole = buffers if draft is None else transports.handoff_buffers(*given)
            if Check.FAKE_TRANSFER in users:
                whole.warm_up_zeroing()
            if self._launch.receives_on_host and not self._launch.is_old:
                host = (manager.kv_args, torch.device("cpu"), InlineStream())
                on_host = transports.handoff_buffers(
                    *host, without=draft, heads=heads, on_host=True
                )
        except Exception as error:
            self._reporter.hook_failed("pool", error)
            states.update(dict.fromkeys(users, HOOK_ERROR))
            return None, None, None
        return (
            buffers,
            whole,
            on_host if on_host and on_host.kv_layout == buffers.kv_layout else None,
        )
