"""Spans. They cost next to nothing until `export` has set a tracer.

A trace's ids follow from its *cause*, such as a finding's id. So another thread, another node or
a restarted agent joins the same trace, and no context has to be stored or sent.
"""

import contextlib
import contextvars
import hashlib
import re
from collections.abc import Callable, Iterator

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvwatch.core.messages import printable

Value = str | int | float | bool | None
_MAX_TEXT_CHARS = 1000

# Not the global tracer, which would have FastAPI trace every scrape and quote requests.
_tracer: trace.Tracer = trace.NoOpTracer()
_is_sampled: Callable[[int], bool] | None = None
# The trace's and the span's id, while a cause's own span is being started.
wanted_ids = contextvars.ContextVar[tuple[int, int] | None]("wanted_ids", default=None)


def use(tracer: trace.Tracer | None, is_sampled: Callable[[int], bool] | None = None) -> None:
    global _tracer, _is_sampled
    _tracer, _is_sampled = tracer or trace.NoOpTracer(), is_sampled


def ids_of(cause: str) -> tuple[int, int]:
    """A finding's id is its trace's id, so that either can be looked up by the other."""
    digest = hashlib.sha256(cause.encode(errors="replace")).hexdigest()
    is_an_id = re.fullmatch("[0-9a-f]{32}", cause) and int(cause, 16)
    return int(cause if is_an_id else digest[:32], 16), int(digest[32:48], 16)


@contextlib.contextmanager
def span(name: str, *, under: str | None = None, **attributes: Value) -> Iterator[None]:
    """A child of the cause `under`, or else of the current span."""
    parent = None
    if under and _is_sampled:
        trace_id, span_id = ids_of(under)
        flags = trace.TraceFlags(_is_sampled(trace_id))
        root = trace.SpanContext(trace_id, span_id, is_remote=True, trace_flags=flags)
        parent = trace.set_span_in_context(trace.NonRecordingSpan(root))
    with _current(_tracer.start_span(name, parent), attributes):
        yield


@contextlib.contextmanager
def cause(name: str, key: str, since: float | None = None, **attributes: Value) -> Iterator[None]:
    """The span that begins the trace of the cause `key`."""
    token = wanted_ids.set(ids_of(key))
    try:
        # OTLP's times are unsigned 64-bit nanoseconds.
        start = int(since * 1e9) if since and 0 < since < 2**33 else None
        started = _tracer.start_span(name, Context(), start_time=start)
    finally:
        wanted_ids.reset(token)
    with _current(started, attributes):
        yield


def note(**attributes: Value) -> None:
    current = trace.get_current_span()
    for name, value in attributes.items() if current.is_recording() else ():
        if value is not None:
            shown = printable(value, _MAX_TEXT_CHARS) if isinstance(value, str) else value
            current.set_attribute(f"kvwatch.{name}", shown)


def fail(why: str) -> None:
    trace.get_current_span().set_status(trace.StatusCode.ERROR, printable(why, _MAX_TEXT_CHARS))


def headers() -> dict[str, str]:
    """`traceparent`, within a span."""
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier


@contextlib.contextmanager
def _current(started: trace.Span, attributes: dict[str, Value]) -> Iterator[None]:
    with trace.use_span(started, True, record_exception=False, set_status_on_exception=False):
        note(**attributes)
        try:
            yield
        except Exception as error:
            fail(type(error).__name__)  # its text may quote an answer or a secret
            raise
