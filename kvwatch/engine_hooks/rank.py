"""The hooks' state in one scheduler process, set up once the engine has its pools."""

import functools
from typing import Any

import torch

from kvwatch.core.reports import ACTIVE, Check, EngineFacts, Total
from kvwatch.core.stamp import Unhashed
from kvwatch.engine_hooks import compat, coverage
from kvwatch.engine_hooks.admission import Admission
from kvwatch.engine_hooks.arrivals import Arrivals
from kvwatch.engine_hooks.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.gate import Gate, GateSetup
from kvwatch.engine_hooks.latch import LatchWatcher
from kvwatch.engine_hooks.peers import Peers
from kvwatch.engine_hooks.pool import Pool
from kvwatch.engine_hooks.reporter import Reporter
from kvwatch.engine_hooks.sender import Sender, SenderSetup
from kvwatch.engine_hooks.settings import FULL, OFF, Settings
from kvwatch.engine_hooks.stream import side_stream

_HOOK_ERROR = "hook_error"
# Whatever stands in the checksum's way, these leave Mooncake's worker to count the pages.
_WORKER_STILL_COUNTS = {ACTIVE, "checksum_off", "unknown_pool", _HOOK_ERROR}


class Rank:
    """A part is None while its checks cannot run; its hooks then do nothing."""

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self.admission: Admission | None = None
        self.arrivals: Arrivals | None = None
        self.sender: Sender | None = None
        self.gate: Gate | None = None
        self.fakes: FakeTransfers | None = None
        self._settings = settings
        self._reporter = reporter

    def start(self, scheduler: Any) -> None:
        """Runs again when a node changes its role."""
        reporter, settings = self._reporter, self._settings
        reporter.start()
        pool_used = reporter.facts is not None
        self.arrivals = self.sender = self.gate = self.fakes = None
        reporter.coverage = dict.fromkeys([Check.LENGTH.value, Check.CHECKSUM.value], _HOOK_ERROR)
        hooks = reporter.hooks = compat.attached()
        facts = reporter.facts = compat.read_facts(scheduler)
        for problem in settings.problems:
            reporter.blind(problem)

        assess = functools.partial(
            coverage.assess,
            facts.role,
            hooks=hooks,
            known_version=compat.is_known(settings.assumed_version or facts.version),
            checksum_on=settings.checksum != OFF,
        )
        # The latch comes first, so that it holds even if the rest cannot be set up.
        if assess(None)[Check.LATCH] == ACTIVE and self.admission is None:
            self._follow_latch(scheduler, facts)
        transport = None if facts.role == "unified" else compat.read_transport(scheduler)
        checks = assess(transport)
        if transport and checks[Check.LENGTH] == ACTIVE:
            pool = self._open_pool(transport, checks)
            self.arrivals = Arrivals()
            if facts.role == "prefill":
                self._guard_prefill(facts, transport, pool, checks[Check.CHECKSUM])
            else:
                self._guard_decode(scheduler, transport, pool, checks[Check.CHECKSUM], pool_used)
        reporter.coverage = {check.value: state for check, state in checks.items()}

        reporter.setup = compat.read_setup(scheduler, transport)
        if missing := [hook for hook, attached in hooks.items() if not attached]:
            reporter.blind(f"hooks did not attach: {', '.join(missing)}")
        if coverage.UNKNOWN_VERSION in checks.values():
            reporter.blind(
                f"SGLang {facts.version} is not a known version; handoffs are unverified"
            )
        reporter.publish_soon()

    def count_aborts(self, scheduler: Any, abort: Any) -> None:
        """Counts the requests that a client or a proxy aborts while prefill may be writing."""
        if self.gate is None or compat.order_in(abort) is not None:
            return
        for req in compat.receiving(scheduler):
            meant = abort.abort_all or req.rid.startswith(abort.rid)
            if meant and not compat.is_fake_transfer(req) and not hasattr(req, "_kvwatch_aborted"):
                req._kvwatch_aborted = True
                self._reporter.add(Total.MID_TRANSFER_ABORTS)

    def _follow_latch(self, scheduler: Any, facts: EngineFacts) -> None:
        reporter = self._reporter
        watcher, peers = None, Peers(reporter)
        if facts.leader:
            watcher = LatchWatcher(self._settings.folder, facts.model, reporter.mode, reporter)
            watcher.start()
            peers.start()
        self.admission = Admission(watcher, peers, reporter)

    def _open_pool(self, transport: compat.Transport, checks: dict[Check, str]) -> Pool | None:
        users = [c for c in (Check.CHECKSUM, Check.FAKE_TRANSFER) if checks.get(c) == ACTIVE]
        if not users:
            return None
        try:
            device = torch.device(transport.device)
            pool = Pool(transport.kv_args, device, side_stream(device))
            pool.warm_up()
        except Exception as error:
            self._reporter.hook_failed("pool", error)
            checks.update(dict.fromkeys(users, _HOOK_ERROR))
            return None
        return pool

    def _guard_prefill(
        self, facts: EngineFacts, transport: compat.Transport, pool: Pool | None, checksum: str
    ) -> None:
        unhashed = Unhashed.__members__.get(checksum.upper(), Unhashed.HOOK_ERROR)
        setup = SenderSetup(
            rows=transport.metadata.bootstrap_room,
            page_size=transport.page_size,
            input_limit=facts.input_limit,
            follows_worker=checksum in _WORKER_STILL_COUNTS,
            pool=pool,
            unhashed=None if pool else unhashed,
            full=self._settings.checksum == FULL,
        )
        self.sender = Sender(setup, self._reporter)

    def _guard_decode(
        self,
        scheduler: Any,
        transport: compat.Transport,
        pool: Pool | None,
        checksum: str,
        pool_used: bool,
    ) -> None:
        wait = functools.partial(compat.wait_for_forward, scheduler)
        self.fakes = FakeTransfers(pool, transport.metadata, wait)
        self.fakes.pool_used = pool_used
        setup = GateSetup(
            page_size=transport.page_size,
            pool=pool if pool and checksum == ACTIVE else checksum,
            may_vote=not transport.pipelined,
            is_fake=compat.is_fake_transfer,
        )
        self.gate = Gate(setup, self.fakes, self._reporter)
