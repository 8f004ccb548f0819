"""Builds the checks that one engine core can run, before it takes its first request."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kvwatch.core.reports import ACTIVE, UNKNOWN_VERSION, Check, EngineFacts, Gauge
from kvwatch.detectors.tripwire import NO_TOKENIZER, Tripwire
from kvwatch.engine_hooks.runtime import patching
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher
from kvwatch.engine_hooks.runtime.hooks import Dispatcher
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import FULL, OFF, Settings
from kvwatch.engine_hooks.vllm import facts
from kvwatch.engine_hooks.vllm.handoff_hooks import ReceiveHooks, SendHooks
from kvwatch.engine_hooks.vllm.ledger_hooks import LedgerHooks
from kvwatch.engine_hooks.vllm.request_hooks import Endings, LatchHooks, TripwireHooks
from kvwatch.engine_hooks.vllm.workers import Workers
from kvwatch.support import vllm as support
from kvwatch.support.coverage import HOOK_ERROR

_OF_THE_LEDGER = (Check.OWNERSHIP, Check.INPUTS, Check.SEALS)
_OF_HANDOFFS = (Check.LENGTH, Check.CHECKSUM)
# Each hook's target, from the engine core on.
_TARGETS = {
    "arrive": "scheduler.add_request",
    "schedule": "scheduler.schedule",
    "result": "scheduler.update_from_output",
    "end": "scheduler._free_request",
    "execute": "model_executor.execute_model",
    "sample": "model_executor.sample_tokens",
    "allocate": "scheduler.kv_cache_manager.block_pool.get_new_blocks",
    "free": "scheduler.kv_cache_manager.block_pool.free_blocks",
    "clear": "scheduler.kv_cache_manager.block_pool.reset_prefix_cache",
    "release": "scheduler.kv_cache_manager.free",
    "release_later": "scheduler.kv_cache_manager.pop_blocks_for_free",
    "reserve": "scheduler.connector.update_state_after_alloc",
    "transferred": "scheduler._update_from_kv_xfer_finished",
    "hand_off": "scheduler._connector_finished",
    "handshake": "_set_kv_connector_handshake_metadata",
    "engine_checksum": "scheduler.kv_checksum._compare",
    "engine_verdict": "scheduler.kv_checksum._verify",
}


class Core:
    def __init__(self, core: Any, name: str, settings: Settings, reporter: Reporter) -> None:
        self._core, self._name, self._settings, self._reporter = core, name, settings, reporter
        self._dispatcher = Dispatcher(reporter.timer, reporter.hook_failed)
        self._endings = Endings(core.scheduler)

    def start(self) -> None:
        reporter, settings = self._reporter, self._settings
        reporter.mode_is_mistyped = settings.mode_is_mistyped
        # Its thread reads these, so no key is added once that has started.
        reporter.coverage = states = {
            c.value: HOOK_ERROR for c in (Check.LATCH, *_OF_HANDOFFS, *_OF_THE_LEDGER)
        }
        try:
            known = reporter.facts = facts.read_facts(self._core, self._name)
            for problem in settings.problems:
                reporter.blind(problem)
            # The latch comes first, so that it holds even if the rest cannot be set up.
            watcher = ControlWatcher(settings.folder, known.model, reporter.mode, reporter)
            with self._building(Check.LATCH):
                self._attach("arrive", "result")
                self._dispatcher.add(self._endings, LatchHooks(watcher, self._endings, reporter))
                states[Check.LATCH.value] = ACTIVE
                watcher.start()
            with self._building(*_OF_HANDOFFS, *_OF_THE_LEDGER):
                self._open_checks(known, watcher)
        finally:
            reporter.start()

    def _open_checks(self, known: EngineFacts, watcher: ControlWatcher) -> None:
        core, settings, reporter = self._core, self._settings, self._reporter
        launch = None
        if support.is_known(settings.assumed_version or known.version):
            launch = facts.read_launch(core)
            reporter.setup = facts.read_setup(core, launch)
            usage = core.scheduler.get_kv_cache_usage
            reporter.probes[Gauge.POOL_USED_TOKENS.value] = lambda: usage() * known.pool_tokens
        else:
            reporter.blind(f"vLLM {known.version} is not a known version; nothing is verified")
        states = support.checks(
            launch,
            hands_off=core.vllm_config.kv_transfer_config is not None,
            ledger=settings.ledger,
            checksum=settings.checksum != OFF,
            scrub=settings.scrub,
        )
        reporter.coverage |= {check.value: state for check, state in states.items()}
        if known.role != "prefill":
            with self._building(Check.TRIPWIRE):
                state = self._set_tripwire(watcher) if launch else UNKNOWN_VERSION
                reporter.coverage[Check.TRIPWIRE.value] = state

        workers = Workers(core.model_executor, self._lose, reporter)
        if self._runs(Check.INPUTS) or self._runs(Check.LENGTH):
            with self._building(Check.INPUTS, Check.SEALS, *_OF_HANDOFFS):
                self._attach("schedule", "execute", "sample")
                workers.open(core.scheduler, [c for c in states if self._runs(c)])
        ledger = None
        if self._runs(Check.OWNERSHIP):
            with self._building(*_OF_THE_LEDGER):
                ledger = self._open_ledger(workers)
        if self._runs(Check.LENGTH):
            with self._building(*_OF_HANDOFFS):
                self._guard_handoffs(workers, ledger)

    def _open_ledger(self, workers: Workers) -> LedgerHooks:
        def end() -> None:
            self._dispatcher.remove(part)
            self._lose(HOOK_ERROR, *_OF_THE_LEDGER)

        self._attach("schedule", "allocate", "free", "clear", "release", "release_later")
        if self._core.scheduler.connector is not None:
            self._attach("reserve", "transferred")
        given = (self._core.scheduler, workers, self._endings, self._reporter)
        part = LedgerHooks(*given, sweep_pages=self._settings.sweep_pages, end=end)
        self._dispatcher.add(part)
        return part

    def _guard_handoffs(self, workers: Workers, ledger: LedgerHooks | None) -> None:
        """Whatever its role, an engine does what each request's parameters ask for."""
        scheduler, reporter = self._core.scheduler, self._reporter
        self._attach("reserve", "hand_off", "handshake")
        if reporter.setup.engine_checksum:
            self._attach("engine_checksum", "engine_verdict")
        sender = SendHooks(scheduler, workers, reporter, full=self._settings.checksum == FULL)
        sender.offer_key()
        self._dispatcher.add(sender, ReceiveHooks(scheduler, workers, ledger, reporter))

    def _set_tripwire(self, watcher: ControlWatcher) -> str:
        from vllm.tokenizers import cached_tokenizer_from_config

        if (tokenizer := cached_tokenizer_from_config(self._core.vllm_config.model_config)) is None:
            return NO_TOKENIZER
        self._attach("end")
        self._dispatcher.add(TripwireHooks(Tripwire(tokenizer, self._reporter), watcher))
        return ACTIVE

    def _attach(self, *hooks: str) -> None:
        for hook in hooks:
            if not self._reporter.hooks.get(hook):
                self._reporter.hooks[hook] = False
                owner, (*path, name) = self._core, _TARGETS[hook].split(".")
                for part in path:
                    owner = getattr(owner, part)
                patching.wrap(owner, name, self._dispatcher.wrapper(hook))
                self._reporter.hooks[hook] = True

    def _runs(self, check: Check) -> bool:
        return self._reporter.coverage.get(check.value) == ACTIVE

    def _lose(self, reason: str, *checks: Check) -> None:
        for check in filter(self._runs, checks):
            self._reporter.coverage[check.value] = reason

    @contextlib.contextmanager
    def _building(self, *checks: Check) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._reporter.hook_failed(checks[0].value, error)
            for check in checks:
                self._reporter.coverage.setdefault(check.value, HOOK_ERROR)
            self._lose(HOOK_ERROR, *checks)
