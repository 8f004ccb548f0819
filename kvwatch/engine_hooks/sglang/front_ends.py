"""The engine's front ends: its HTTP server and that one's workers, the Rust server, and gRPC."""

from collections.abc import Callable
from typing import Any

from kvwatch.engine_hooks.runtime.http_middleware import Routes

_INFERENCE_PATHS = (
    *("/generate", "/encode", "/classify", "/invocations", "/vertex_generate"),
    *("/api/chat", "/api/generate"),
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/classify", "/v1/score", "/v1/rerank", "/v1/audio/transcriptions"),
)
ROUTES = Routes(frozenset(_INFERENCE_PATHS), request_id=b"rid", handoff_id=b"bootstrap_room")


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
