"""The hooks of the engine's front ends: its HTTP server and workers, the Rust server, and gRPC.

Each kills the engine if its warm-up is refused. To the scheduler a warm-up is a request like any
other, and whatever exempted it could be copied by a client. So under a latch it is not sent.
"""

import threading
from collections.abc import Callable
from typing import Any

from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher
from kvwatch.engine_hooks.runtime.hooks import HANDLED, Instead
from kvwatch.engine_hooks.runtime.http_middleware import DisabledModelMiddleware, Routes
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import facts

# Takes the server's arguments, and returns whether it succeeded.
WarmUp = Callable[[Any], bool]
_INFERENCE_PATHS = (
    *("/generate", "/encode", "/classify", "/invocations", "/vertex_generate"),
    *("/api/chat", "/api/generate"),
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/classify", "/v1/score", "/v1/rerank", "/v1/audio/transcriptions"),
)
ROUTES = Routes(frozenset(_INFERENCE_PATHS), request_id=b"rid", handoff_id=b"bootstrap_room")


class _Thread(threading.local):
    is_warming = False
    was_spared = False


class WarmUps:
    def __init__(self, is_latched: Callable[[], bool], reporter: Reporter) -> None:
        self._is_latched = is_latched
        self._reporter = reporter
        self._thread = _Thread()

    def guarded(self, warm_up: WarmUp, mark_up: Callable[[Any], None] | None = None) -> WarmUp:
        """`mark_up` does what a warm-up that succeeds does besides returning."""

        def run(server_args: Any) -> bool:
            if not self._skips():
                self._thread.is_warming, self._thread.was_spared = True, False
                try:
                    succeeded = warm_up(server_args)
                finally:
                    self._thread.is_warming = False
                if succeeded or not self._thread.was_spared:
                    return succeeded
            if mark_up:
                mark_up(server_args)
            return True

        return run

    def spares_engine(self) -> bool:
        """Asked as the engine is about to kill itself: did a latch cut this warm-up short?"""
        self._thread.was_spared = self._thread.is_warming and self._is_latched()
        return self._thread.was_spared

    def _skips(self) -> bool:
        try:
            return self._is_latched()
        except Exception as error:  # this runs on the engine's thread, outside any guard
            self._reporter.hook_failed("warm_up", error)
            return False


def add_middleware(middleware: Callable[..., Any], **options: Any) -> None:
    from sglang.srt.entrypoints.http_server import app

    if app.middleware_stack is None:
        app.add_middleware(middleware, **options)
    else:  # a tokenizer worker is set up by an app that has already started
        app.middleware_stack = middleware(app.middleware_stack, **options)


class LoadsPlugins(dict[str, Any]):
    """Whoever unpickles this loads the engine's plugins, and gets a plain dictionary.

    Before 1.0, tokenizer workers load none. All that their parent gives them is a pickle.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_plugins, (dict(self),)


def _load_plugins(contents: dict[str, Any]) -> dict[str, Any]:
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return contents


def http_warm_up() -> Any:
    from sglang.srt.entrypoints import http_server

    return http_server._execute_server_warmup


def mark_up(server_args: Any) -> None:
    """What the HTTP server's warm-up does once it has succeeded."""
    from sglang.srt.entrypoints import http_server

    if http_server._global_state is None:  # it was warming up the Rust server
        return
    if hasattr(http_server, "_mark_server_up"):  # 1.0
        http_server._mark_server_up(server_args)
    else:
        http_server._global_state.tokenizer_manager.server_status = http_server.ServerStatus.Up


def wrap_grpc_warm_up(wrap: Callable[[Any], Any]) -> None:
    from smg_grpc_servicer.sglang import server  # type: ignore[import-not-found]

    server._execute_grpc_server_warmup = wrap(server._execute_grpc_server_warmup)


def uses_rust_server() -> bool:
    from sglang.srt.environ import envs

    return bool(envs.SGLANG_RUST_SERVER.get())


def skip_rust_warm_ups() -> None:
    """From 0.5.20 the Rust server warms itself up, as these options say when it is launched."""
    from sglang.srt.runtime_context import get_context

    get_context().override("kvwatch", skip_server_warmup=True, warmups=None)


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
        add_middleware(DisabledModelMiddleware, watcher=watcher, routes=ROUTES)

    def before_workers(self, port_args: Any, server_args: Any, scheduler_info: Any) -> Instead:
        info = LoadsPlugins(scheduler_info)
        return Instead(lambda write: write(port_args, server_args, info))

    def before_warm_up(self, *args: Any, **options: Any) -> Instead:
        warm_up = options.get("execute_warmup_func") or http_warm_up()
        options["execute_warmup_func"] = self._warm_ups.guarded(warm_up, mark_up)
        return Instead(lambda wait_and_warm_up: wait_and_warm_up(*args, **options))

    def before_stock_warm_up(self, server_args: Any) -> Instead:
        """0.5.19 calls it directly for the Rust server."""
        guarded = self._warm_ups.guarded
        return Instead(lambda warm_up: guarded(warm_up, mark_up)(server_args))

    def before_named_warm_ups(
        self, disaggregation_mode: str, warmup_names: list[str], tokenizer_manager: Any
    ) -> Instead | None:
        if not self._is_latched():
            return None
        return Instead(lambda execute: execute(disaggregation_mode, [], tokenizer_manager))

    def before_rust(self, *_: Any, **__: Any) -> None:
        if uses_rust_server() and self._is_latched():
            skip_rust_warm_ups()

    def before_grpc(self, *_: Any, **__: Any) -> None:
        wrap_grpc_warm_up(self._warm_ups.guarded)

    def before_kill(self, *_: Any, **__: Any) -> object:
        return HANDLED if self._warm_ups.spares_engine() else None
