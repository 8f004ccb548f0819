"""The hooks of the processes that face clients: the 503 and warm-up under a latch."""

from typing import Any

from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher
from kvwatch.engine_hooks.runtime.hooks import HANDLED, Instead
from kvwatch.engine_hooks.runtime.http_middleware import DisabledModelMiddleware
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import facts, front_ends
from kvwatch.engine_hooks.sglang.warm_ups import WarmUps


class FrontEndHooks:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings = settings
        self._reporter = reporter
        self._warm_ups = WarmUps(self._is_latched, reporter)

    def _new_watcher(self) -> ControlWatcher:
        reporter = self._reporter
        return ControlWatcher(self._settings.folder, facts.model_name(), reporter.mode, reporter)

    def _is_latched(self) -> bool:
        """Read afresh: the scheduler may have obeyed a latch that no thread here has seen yet."""
        watcher = self._new_watcher()
        watcher.refresh()
        return watcher.control.disabled

    def before_http(self, *_: Any, **__: Any) -> None:
        watcher = self._new_watcher()
        watcher.start()
        front_ends.add_middleware(
            DisabledModelMiddleware, watcher=watcher, routes=front_ends.ROUTES
        )

    def before_workers(self, port_args: Any, server_args: Any, scheduler_info: Any) -> Instead:
        info = front_ends.LoadsPlugins(scheduler_info)
        return Instead(lambda write: write(port_args, server_args, info))

    def before_warm_up(self, *args: Any, **options: Any) -> Instead:
        warm_up = options.get("execute_warmup_func") or front_ends.http_warm_up()
        options["execute_warmup_func"] = self._warm_ups.guarded(warm_up, front_ends.mark_up)
        return Instead(lambda wait_and_warm_up: wait_and_warm_up(*args, **options))

    def before_stock_warm_up(self, server_args: Any) -> Instead:
        """0.5.19 calls it directly for the Rust server."""
        guarded = self._warm_ups.guarded
        return Instead(lambda warm_up: guarded(warm_up, front_ends.mark_up)(server_args))

    def before_named_warm_ups(
        self, disaggregation_mode: str, warmup_names: list[str], tokenizer_manager: Any
    ) -> Instead | None:
        if not self._is_latched():
            return None
        return Instead(lambda execute: execute(disaggregation_mode, [], tokenizer_manager))

    def before_rust(self, *_: Any, **__: Any) -> None:
        if front_ends.uses_rust_server() and self._is_latched():
            front_ends.skip_rust_warm_ups()

    def before_grpc(self, *_: Any, **__: Any) -> None:
        front_ends.wrap_grpc_warm_up(self._warm_ups.guarded)

    def before_kill(self, *_: Any, **__: Any) -> object:
        return HANDLED if self._warm_ups.spares_engine() else None
