"""The life of the hooks in one scheduler process."""

from collections.abc import Mapping
from typing import Any

from kvwatch.core import records
from kvwatch.core.messages import log
from kvwatch.core.reports import ACTIVE, Check, EngineFacts, Gauge
from kvwatch.detectors.tripwire import NO_TOKENIZER, Tripwire
from kvwatch.engine_hooks.runtime import hooks, shutdown
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher
from kvwatch.engine_hooks.runtime.peer_abort import PeerAborter
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import compatibility, facts, id_hooks, memory, targets
from kvwatch.engine_hooks.sglang.admission_hooks import AdmissionHooks
from kvwatch.engine_hooks.sglang.checks import Checks
from kvwatch.engine_hooks.sglang.request_hooks import CacheKeyHooks, TripwireHooks
from kvwatch.support import releases
from kvwatch.support.coverage import HOOK_ERROR, MISSING_HOOK


class Rank:
    def __init__(
        self, settings: Settings, reporter: Reporter, dispatcher: hooks.Dispatcher
    ) -> None:
        self.dispatcher = dispatcher
        self._settings = settings
        self._reporter = reporter
        self._watcher: ControlWatcher | None = None
        self._follows_latch = self._has_arrivals = False
        self._checks: Checks | None = None

    def after_start(self, _result: Any, scheduler: Any, *_: Any, **__: Any) -> None:
        offloads = facts.read_options().get("disaggregation_decode_enable_offload_kvcache")
        if self._reporter.facts or not offloads:
            self.start(scheduler)

    def before_ready(self, scheduler: Any) -> None:
        """What offloads decode's KV is built only after `start`. Or that hook did not attach."""
        if self._reporter.facts is None:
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
        is_pool_used = reporter.facts is not None
        if self._checks:
            self._checks.close()
        unset = (Check.LENGTH, Check.CHECKSUM, Check.OWNERSHIP)
        reporter.coverage = {check.value: HOOK_ERROR for check in unset}
        attached = reporter.hooks = targets.attached(settings.assumed_version)
        known = reporter.facts = facts.read_facts(scheduler)
        for problem in settings.problems:
            reporter.blind(problem)

        # The latch comes first, so that it holds even if the rest cannot be set up.
        lacks_latch = hooks.lacks(targets.HOOKS.values(), attached, known.role, Check.LATCH)
        if not (lacks_latch or self._follows_latch):
            self._follow_latch(known, is_stage=memory.is_pipelined(scheduler))
        launch = facts.read_launch(scheduler, known.role, self._release(known.version))
        checks = self._checks = Checks(scheduler, launch, settings, reporter, self.dispatcher)
        if launch.release and not reporter.is_provisional:
            self._add_arrivals(scheduler, launch.options, known.engine)
        checks.open_ledger()
        checks.guard_handoffs(known, is_pool_used=is_pool_used)
        if self._watcher and known.role != "prefill":
            checks.states[Check.TRIPWIRE] = self._set_tripwire(scheduler, checks, self._watcher)
        checks.publish()

        reporter.setup = facts.read_setup(scheduler, known.role != "unified")
        if launch.release and (used := memory.usage_probe(scheduler)):
            reporter.probes = {Gauge.POOL_USED_TOKENS.value: used}
        if missing := [hook for hook, is_attached in attached.items() if not is_attached]:
            reporter.blind(f"hooks did not attach: {', '.join(missing)}")
        reporter.publish_soon()

    def _release(self, version: str) -> str | None:
        """The known release whose source the engine has, or seems to have."""
        if releases.is_known(assumed := self._settings.assumed_version or version):
            return assumed
        release, differing = compatibility.nearest()
        if differing:
            self._reporter.blind(
                f"SGLang {version} is not a known version; nothing is verified: see kvwatch-compat"
            )
            return None
        self._reporter.is_provisional = True
        log.warning(
            "kvwatch does not know SGLang %s, so its checks only report. To let them fail"
            " requests, set KVWATCH_ASSUME_VERSION=%s",
            *(version, release),
        )
        return release

    def _add_arrivals(self, scheduler: Any, options: Mapping[str, Any], engine: str) -> None:
        """Once, as the weights outlast a change of role. The ledger must come after them."""
        if not self._has_arrivals:
            self.dispatcher.add(CacheKeyHooks(scheduler, options, engine))
            if id_hooks.gives_aliases(options, targets.follows_ids(self._settings.assumed_version)):
                self.dispatcher.add(id_hooks.AliasHooks())
            self._has_arrivals = True

    def _follow_latch(self, known: EngineFacts, *, is_stage: bool) -> None:
        reporter, watcher = self._reporter, None
        peers = PeerAborter(reporter)
        if known.leader:
            watcher = ControlWatcher(self._settings.folder, known.model, reporter.mode, reporter)
            watcher.start()
        if known.leader or is_stage:
            peers.start()
        self.dispatcher.add(AdmissionHooks(watcher, peers, reporter, is_stage=is_stage))
        self._watcher, self._follows_latch = watcher, True

    def _set_tripwire(self, scheduler: Any, checks: Checks, watcher: ControlWatcher) -> str:
        """On the leader alone: every rank sees the same output."""
        if checks.lacks_hook(Check.TRIPWIRE):
            return MISSING_HOOK
        if scheduler.tokenizer is None:
            return NO_TOKENIZER
        try:
            checks.add(TripwireHooks(Tripwire(scheduler.tokenizer, self._reporter), watcher))
        except Exception as error:
            self._reporter.hook_failed("tripwire", error)
            return HOOK_ERROR
        return ACTIVE
