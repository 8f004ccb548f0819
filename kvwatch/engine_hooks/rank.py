"""The hooks' state in one scheduler process, set up once the engine has its pools."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kvwatch.core.reports import ACTIVE, Check, EngineFacts, Gauge
from kvwatch.core.stamp import Unhashed
from kvwatch.engine_hooks import coverage, tripwire
from kvwatch.engine_hooks.admission import Admission
from kvwatch.engine_hooks.arrivals import Arrivals
from kvwatch.engine_hooks.compat import facts, paging, requests, targets, transports
from kvwatch.engine_hooks.compat.transports import Transport
from kvwatch.engine_hooks.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.gate import Gate, GateSetup
from kvwatch.engine_hooks.latch import LatchWatcher
from kvwatch.engine_hooks.ledger.agreement import Agreement
from kvwatch.engine_hooks.ledger.hooks import HOOK_ERROR, LedgerHooks
from kvwatch.engine_hooks.ledger.opening import open_ledger
from kvwatch.engine_hooks.peers import Peers
from kvwatch.engine_hooks.pool import Pool
from kvwatch.engine_hooks.releases import Releases
from kvwatch.engine_hooks.reporter import Reporter
from kvwatch.engine_hooks.sender import Sender, SenderSetup
from kvwatch.engine_hooks.settings import FULL, OFF, Settings
from kvwatch.engine_hooks.stream import side_stream

# Takes a hook's name, and the object and method to wrap. Returns whether that method exists.
Attach = Callable[[str, Any, str], bool]
# Whatever stands in the checksum's way, these leave the transport's worker to count the pages.
_WORKER_STILL_COUNTS = {ACTIVE, "checksum_off", "unknown_pool", HOOK_ERROR}


class Rank:
    """A part is None while its checks cannot run; its hooks then do nothing."""

    def __init__(
        self, settings: Settings, reporter: Reporter, ledger: LedgerHooks, attach: Attach
    ) -> None:
        self.admission: Admission | None = None
        self.arrivals: Arrivals | None = None
        self.sender: Sender | None = None
        self.gate: Gate | None = None
        self.fakes: FakeTransfers | None = None
        self.releases: Releases | None = None
        self.tripwire: tripwire.Tripwire | None = None
        self._watcher: LatchWatcher | None = None
        self._settings = settings
        self._reporter = reporter
        self._ledger = ledger
        self._attach = attach

    def start(self, scheduler: Any) -> None:
        """Runs again when a node changes its role."""
        reporter, settings = self._reporter, self._settings
        reporter.start()
        pool_used = reporter.facts is not None
        self.arrivals = self.sender = self.gate = self.fakes = self.releases = None
        self.tripwire = None
        self._ledger.use(None)
        unset = (Check.LENGTH, Check.CHECKSUM, Check.OWNERSHIP)
        reporter.coverage = {check.value: HOOK_ERROR for check in unset}
        hooks = reporter.hooks = targets.attached(settings.assumed_version)
        known = reporter.facts = facts.read_facts(scheduler)
        for problem in settings.problems:
            reporter.blind(problem)

        known_version = targets.is_known(settings.assumed_version or known.version)
        assess = functools.partial(
            coverage.assess,
            known.role,
            hooks=hooks,
            known_version=known_version,
            checksum_on=settings.checksum != OFF,
        )
        # The latch comes first, so that it holds even if the rest cannot be set up.
        if assess(None)[Check.LATCH] == ACTIVE and self.admission is None:
            self._follow_latch(scheduler, known)
        transport = None if known.role == "unified" else transports.read_transport(scheduler)
        if transport and known_version:
            self._attach_late(transports.methods(scheduler))
        checks = assess(transport)
        checks |= self._open_ledger(scheduler, known.role, checks, known_version)
        if transport and checks[Check.LENGTH] == ACTIVE:
            self._guard_handoffs(scheduler, known, transport, checks, pool_used)
        if self._watcher and known.role != "prefill":
            checks[Check.TRIPWIRE] = self._set_tripwire(scheduler.tokenizer, self._watcher)
        reporter.coverage = {check.value: state for check, state in checks.items()}

        reporter.setup = facts.read_setup(scheduler, transport)
        if known_version and (used := paging.usage_probe(scheduler)):
            reporter.probes = {Gauge.POOL_USED_TOKENS.value: used}
        if missing := [hook for hook, attached in hooks.items() if not attached]:
            reporter.blind(f"hooks did not attach: {', '.join(missing)}")
        if not known_version:
            reporter.blind(f"SGLang {known.version} is not a known version; nothing is verified")
        reporter.publish_soon()

    def _attach_late(self, methods: list[tuple[str, Any, str]]) -> None:
        hooks = self._reporter.hooks
        for hook, owner, method in methods:
            hooks[hook] = self._attach(hook, owner, method) and hooks.get(hook, True)

    def _open_ledger(
        self, scheduler: Any, role: str, checks: dict[Check, str], known_version: bool
    ) -> dict[Check, str]:
        settings, warden = self._settings, None
        agreement = Agreement(facts.attention_group(scheduler))
        try:
            obstacle = paging.obstacle(scheduler, facts.read_options()) if known_version else None
            if settings.ledger and known_version and not obstacle:
                allocator = paging.page_allocator(scheduler.token_to_kv_pool_allocator)
                self._attach_late(paging.methods(allocator, scheduler.tree_cache))
            state = coverage.assess_ledger(
                checks,
                role,
                obstacle,
                self._reporter.hooks,
                known_version=known_version,
                ledger_on=settings.ledger,
            )
            if state == ACTIVE:
                warden, covered = open_ledger(scheduler, settings, agreement, self._reporter)
        except Exception as error:
            self._reporter.hook_failed("ledger", error)
            state = HOOK_ERROR
        if agreement.all_ready(warden is not None):
            self._ledger.use(warden)
            return {Check.OWNERSHIP: ACTIVE, **covered}
        if state == ACTIVE:
            state = "ranks_differ"
            self._reporter.blind("the ledger is off, as another rank of this group cannot run it")
        return dict.fromkeys([Check.OWNERSHIP, Check.SEALS, *[Check.SCRUB] * settings.scrub], state)

    def _guard_handoffs(
        self,
        scheduler: Any,
        known: EngineFacts,
        transport: Transport,
        checks: dict[Check, str],
        pool_used: bool,
    ) -> None:
        pool = self._open_pool(transport, checks)
        self.arrivals = Arrivals()
        if known.role == "prefill":
            self._guard_prefill(known, transport, pool, checks[Check.CHECKSUM])
        else:
            self._guard_decode(scheduler, transport, pool, checks[Check.CHECKSUM], pool_used)

    def _follow_latch(self, scheduler: Any, known: EngineFacts) -> None:
        reporter = self._reporter
        watcher, peers = None, Peers(reporter)
        if known.leader:
            watcher = LatchWatcher(self._settings.folder, known.model, reporter.mode, reporter)
            watcher.start()
            peers.start()
        self.admission, self._watcher = Admission(watcher, peers, reporter), watcher

    def _set_tripwire(self, tokenizer: Any, watcher: LatchWatcher) -> str:
        """On the leader alone: every rank sees the same output."""
        if not self._reporter.hooks.get("release"):
            return coverage.MISSING_HOOK
        if tokenizer is None:
            return tripwire.NO_TOKENIZER
        try:
            self.tripwire = tripwire.Tripwire(tokenizer, watcher, self._reporter)
        except Exception as error:
            self._reporter.hook_failed("tripwire", error)
            return HOOK_ERROR
        return ACTIVE

    def _open_pool(self, transport: Transport, checks: dict[Check, str]) -> Pool | None:
        users = [c for c in (Check.CHECKSUM, Check.FAKE_TRANSFER) if checks.get(c) == ACTIVE]
        if not users:
            return None
        try:
            device = torch.device(transport.device)
            pool = Pool(transport.kv_args, device, side_stream(device))
            pool.warm_up()
        except Exception as error:
            self._reporter.hook_failed("pool", error)
            checks.update(dict.fromkeys(users, HOOK_ERROR))
            return None
        return pool

    def _guard_prefill(
        self, known: EngineFacts, transport: Transport, pool: Pool | None, checksum: str
    ) -> None:
        unhashed = Unhashed.__members__.get(checksum.upper(), Unhashed.HOOK_ERROR)
        setup = SenderSetup(
            rows=transport.metadata.bootstrap_room,
            page_size=transport.page_size,
            input_limit=known.input_limit,
            auto_truncate=bool(facts.read_options()["allow_auto_truncate"]),
            follows_worker=checksum in _WORKER_STILL_COUNTS,
            pool=pool,
            unhashed=None if pool else unhashed,
            full=self._settings.checksum == FULL,
            warden=self._ledger.warden,
        )
        self.sender = Sender(setup, self._reporter)

    def _guard_decode(
        self,
        scheduler: Any,
        transport: Transport,
        pool: Pool | None,
        checksum: str,
        pool_used: bool,
    ) -> None:
        wait = functools.partial(paging.wait_for_forward, scheduler)
        self.fakes = FakeTransfers(pool, transport.metadata, wait)
        self.fakes.pool_used = pool_used
        setup = GateSetup(
            page_size=transport.page_size,
            pool=pool if pool and checksum == ACTIVE else checksum,
            may_vote=not transport.pipelined,
            is_fake=requests.is_fake_transfer,
            warden=self._ledger.warden,
        )
        self.gate = Gate(setup, self.fakes, self._reporter)
        self.releases = Releases(self._reporter)
