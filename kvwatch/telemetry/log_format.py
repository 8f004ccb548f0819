"""The agent's log on standard error: text, or one JSON object a line."""

import logging
import threading
from enum import Enum

from opentelemetry import trace
from pythonjsonlogger.json import JsonFormatter

from kvwatch.core.messages import one_line


class LogFormat(str, Enum):
    TEXT = "text"
    JSON = "json"


class _Text(logging.Formatter):
    """A message is one line, a traceback is indented below it, and neither has control codes."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return one_line(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(one_line, super().format(record).split("\n")))


def set_up(form: LogFormat) -> None:
    handler = logging.StreamHandler()
    if form is LogFormat.JSON:
        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter([*names, "message"], rename_fields=names, timestamp="time")
        )
        handler.addFilter(_add_trace)
    else:
        handler.setFormatter(_Text("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    threading.excepthook = _log_crash
    logging.getLogger("kvwatch").setLevel(logging.INFO)


def _log_crash(crash: threading.ExceptHookArgs) -> None:
    if crash.exc_type is not SystemExit:
        logging.getLogger("kvwatch").error("A thread has failed", exc_info=crash.exc_value)


def _add_trace(record: logging.LogRecord) -> bool:
    if (context := trace.get_current_span().get_span_context()).is_valid:
        record.trace_id = trace.format_trace_id(context.trace_id)
        record.span_id = trace.format_span_id(context.span_id)
    return True
