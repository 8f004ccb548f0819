"""Sets up the checks that one scheduler process can run, once the engine has its pools."""

from typing import Any

from kvwatch.core import records
from kvwatch.core.reports import ACTIVE, Check, EngineFacts, Gauge
from kvwatch.core.stamp import Unhashed
from kvwatch.detectors.device.streams import side_stream
from kvwatch.detectors.handoff.buffers import HandoffBuffers
from kvwatch.detectors.handoff.receiver import HandoffReceiver
from kvwatch.detectors.handoff.sender import HandoffSender
from kvwatch.detectors.ledger.ledger import Ledger
from kvwatch.detectors.ledger.rank_vote import GroupVote
from kvwatch.detectors.tripwire import NO_TOKENIZER, Tripwire
from kvwatch.engine_hooks.runtime import hooks, shutdown
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher
from kvwatch.engine_hooks.runtime.coverage import HOOK_ERROR, Coverage
from kvwatch.engine_hooks.runtime.peer_abort import PeerAborter
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import FULL, Settings
from kvwatch.engine_hooks.sglang import facts, memory, targets, transports, versions
from kvwatch.engine_hooks.sglang.admission_hooks import AdmissionHooks
from kvwatch.engine_hooks.sglang.decode_hooks import DecodeHooks
from kvwatch.engine_hooks.sglang.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.sglang.ledger_hooks import LedgerHooks, VoteHooks
from kvwatch.engine_hooks.sglang.prefill_hooks import PrefillHooks
from kvwatch.engine_hooks.sglang.request_hooks import PromptHooks, TripwireHooks

# Whatever stands in the checksum's way, these leave the transport's worker to count the pages.
_WORKER_STILL_COUNTS = {ACTIVE, "checksum_off", "unknown_pool", HOOK_ERROR}


class Rank:
    def __init__(
        self, settings: Settings, reporter: Reporter, dispatcher: hooks.Dispatcher
    ) -> None:
        self.dispatcher = dispatcher
        self.ledger: Ledger | None = None
        self._settings = settings
        self._reporter = reporter
        self._watcher: ControlWatcher | None = None
        self._follows_latch = False
        # Those that depend on the role.
        self._parts: list[object] = []

    def after_start(self, _result: Any, scheduler: Any, *_: Any, **__: Any) -> None:
        self.start(scheduler)

    def before_ready(self, scheduler: Any) -> None:
        if self._reporter.facts is None:  # `start` did not attach
            self.start(scheduler)

    def after_describe(self, result: Any, *_: Any, **__: Any) -> None:
        """Puts the rank's report in `/server_info`, where `kvwatch check` finds it from afar."""
        if report := self._reporter.snapshot():
            result.internal_state["kvwatch"] = records.encode(report).decode()

    def before_release(self, *_: Any, **__: Any) -> None:
        if (reason := self._reporter.coverage.get(Check.OWNERSHIP.value, ACTIVE)) != ACTIVE:
            self._reporter.count_checks({Check.OWNERSHIP: reason})

    def before_shutdown(self, *_: Any, **__: Any) -> None:
        shutdown.announce(self._settings.folder, facts.engine_name())

    before_sigterm = before_shutdown

    def start(self, scheduler: Any) -> None:
        """Runs again when a node changes its role."""
        reporter, settings = self._reporter, self._settings
        reporter.start()
        pool_used = reporter.facts is not None
        self.dispatcher.remove(*self._parts)
        self._parts, self.ledger = [], None
        unset = (Check.LENGTH, Check.CHECKSUM, Check.OWNERSHIP)
        reporter.coverage = {check.value: HOOK_ERROR for check in unset}
        attached = reporter.hooks = targets.attached(settings.assumed_version)
        known = reporter.facts = facts.read_facts(scheduler)
        for problem in settings.problems:
            reporter.blind(problem)
        coverage = Coverage(
            role=known.role,
            known_version=versions.is_known(settings.assumed_version or known.version),
            settings=settings,
            lacks_hook=lambda c: hooks.lacks(targets.HOOKS.values(), attached, known.role, c),
        )

        # The latch comes first, so that it holds even if the rest cannot be set up.
        checks = {Check.LATCH: coverage.of_hooks(Check.LATCH)}
        if checks[Check.LATCH] == ACTIVE and not self._follows_latch:
            self._follow_latch(known)
        transport = None if known.role == "unified" else transports.read_transport(scheduler)
        if transport and transport.is_followed and coverage.known_version:
            self.attach_late(scheduler, known.role, Check.CHECKSUM)
        checks |= coverage.of_handoffs(transport)
        checks |= self._open_ledger(scheduler, coverage, checks[Check.LENGTH])
        if checks[Check.LENGTH] == ACTIVE:
            self._guard_handoffs(scheduler, known, checks, pool_used)
        if self._watcher and known.role != "prefill":
            checks[Check.TRIPWIRE] = self._set_tripwire(scheduler, coverage, self._watcher)
        reporter.coverage = {check.value: state for check, state in checks.items()}

        reporter.setup = facts.read_setup(scheduler, transport is not None)
        if coverage.known_version and (used := memory.usage_probe(scheduler)):
            reporter.probes = {Gauge.POOL_USED_TOKENS.value: used}
        if missing := [hook for hook, is_attached in attached.items() if not is_attached]:
            reporter.blind(f"hooks did not attach: {', '.join(missing)}")
        if not coverage.known_version:
            reporter.blind(f"SGLang {known.version} is not a known version; nothing is verified")
        reporter.publish_soon()

    def attach_late(self, scheduler: Any, role: str, check: Check) -> None:
        """Wraps the methods of objects that exist only once the engine is built."""
        for name, hook in targets.HOOKS.items():
            if hook.serves(role, check) and not isinstance(hook.target, str):
                wrapper = self.dispatcher.wrapper(name)
                wrapped = [targets.wrap(*found, wrapper) for found in hook.target(scheduler)]
                self._reporter.hooks[name] = all(wrapped)

    def use_ledger(self, ledger: Ledger, *, speculates: bool) -> None:
        self.ledger, end = ledger, self.end_ledger
        self._add(VoteHooks(ledger, end), LedgerHooks(ledger, end, speculates=speculates))

    def end_ledger(self) -> None:
        if self.ledger and not self.ledger.is_broken:
            self.ledger.give_up()
            self.dispatcher.remove(*(part for part in self._parts if type(part) is LedgerHooks))
            coverage = self._reporter.coverage
            lost = (Check.OWNERSHIP.value, Check.SEALS.value, Check.SCRUB.value)
            self._reporter.coverage = coverage | {c: HOOK_ERROR for c in lost if c in coverage}

    def _add(self, *parts: object) -> None:
        self._parts += parts
        self.dispatcher.add(*parts)

    def _follow_latch(self, known: EngineFacts) -> None:
        reporter, watcher = self._reporter, None
        peers = PeerAborter(reporter)
        if known.leader:
            watcher = ControlWatcher(self._settings.folder, known.model, reporter.mode, reporter)
            watcher.start()
            peers.start()
        self.dispatcher.add(AdmissionHooks(watcher, peers, reporter))
        self._watcher, self._follows_latch = watcher, True

    def _open_ledger(self, scheduler: Any, coverage: Coverage, length: str) -> dict[Check, str]:
        settings, reporter, ledger = self._settings, self._reporter, None
        role, ranks = coverage.role, GroupVote(facts.attention_group(scheduler))
        try:
            is_known = coverage.known_version
            obstacle = memory.obstacle(scheduler, facts.read_options()) if is_known else None
            if settings.ledger and is_known and not obstacle:
                self.attach_late(scheduler, role, Check.OWNERSHIP)
            if (state := coverage.of_ledger(length, obstacle)) == ACTIVE:
                pool, covered = memory.open_pool(scheduler, settings, reporter)
                ledger = Ledger([pool], ranks, reporter, hands_off=role == "prefill")
        except Exception as error:
            reporter.hook_failed("ledger", error)
            state = HOOK_ERROR
        if ranks.all_ready(ledger is not None) and ledger:
            self.use_ledger(ledger, speculates=not scheduler.spec_algorithm.is_none())
            return {Check.OWNERSHIP: ACTIVE, **covered}
        if state == ACTIVE:
            state = "ranks_differ"
            reporter.blind("the ledger is off, as another rank of this group cannot run it")
        return dict.fromkeys([Check.OWNERSHIP, Check.SEALS, *[Check.SCRUB] * settings.scrub], state)

    def _guard_handoffs(
        self, scheduler: Any, known: EngineFacts, checks: dict[Check, str], pool_used: bool
    ) -> None:
        buffers, with_draft = self._open_buffers(scheduler, checks)
        checksum, reporter = checks[Check.CHECKSUM], self._reporter
        metadata = scheduler.disagg_metadata_buffers
        page_size = int(scheduler.token_to_kv_pool_allocator.page_size)
        ledger = self.ledger.pools[memory.KV] if self.ledger else None
        self._add(PromptHooks())
        if known.role == "prefill":
            sender = HandoffSender(
                page_size=page_size,
                input_limit=known.input_limit,
                auto_truncate=bool(facts.read_options()["allow_auto_truncate"]),
                buffers=buffers or Unhashed.__members__.get(checksum.upper(), Unhashed.HOOK_ERROR),
                full=self._settings.checksum == FULL,
                ledger=ledger,
                sink=reporter,
            )
            counts = checksum in _WORKER_STILL_COUNTS
            self._add(PrefillHooks(sender, metadata.bootstrap_room, follows_worker=counts))
            return
        fakes = FakeTransfers(with_draft, metadata, lambda: memory.wait_for_forward(scheduler))
        fakes.pool_used = pool_used
        receiver = HandoffReceiver(
            page_size=page_size,
            buffers=buffers if buffers and checksum == ACTIVE else checksum,
            may_block=checks[Check.HANDOFF_BLOCKING] == ACTIVE,
            ledger=ledger,
            sink=reporter,
        )
        self._add(DecodeHooks(receiver, fakes, reporter, self.end_ledger))

    def _open_buffers(
        self, scheduler: Any, checks: dict[Check, str]
    ) -> tuple[HandoffBuffers | None, HandoffBuffers | None]:
        """The target model's, and all. Only one role may have a draft, so that is not hashed."""
        users = [c for c in (Check.CHECKSUM, Check.FAKE_TRANSFER) if checks.get(c) == ACTIVE]
        if not users:
            return None, None
        try:
            device = scheduler.req_to_token_pool.req_to_token.device
            given = (transports.kv_manager(scheduler).kv_args, device, side_stream(device))
            buffers = whole = transports.handoff_buffers(*given)
            if (draft := transports.draft_pool(scheduler)) is not None:
                buffers = transports.handoff_buffers(*given, without=draft)
            buffers.warm_up()
        except Exception as error:
            self._reporter.hook_failed("pool", error)
            checks.update(dict.fromkeys(users, HOOK_ERROR))
            return None, None
        return buffers, whole

    def _set_tripwire(self, scheduler: Any, coverage: Coverage, watcher: ControlWatcher) -> str:
        """On the leader alone: every rank sees the same output."""
        if (state := coverage.of_hooks(Check.TRIPWIRE)) != ACTIVE:
            return state
        if scheduler.tokenizer is None:
            return NO_TOKENIZER
        try:
            self._add(TripwireHooks(Tripwire(scheduler.tokenizer, self._reporter), watcher))
        except Exception as error:
            self._reporter.hook_failed("tripwire", error)
            return HOOK_ERROR
        return ACTIVE
