"""The agent's log on standard error: text, or one JSON object a line."""

import logging
from enum import Enum

from opentelemetry import trace
from pythonjsonlogger.json import JsonFormatter


class LogFormat(str, Enum):
    TEXT = "text"
    JSON = "json"


def set_up(form: LogFormat) -> None:
    handler = logging.StreamHandler()
    if form is LogFormat.JSON:
        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter([*names, "message"], rename_fields=names, timestamp="time")
        )
        handler.addFilter(_add_trace)
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("kvwatch").setLevel(logging.INFO)


def _add_trace(record: logging.LogRecord) -> bool:
    if (context := trace.get_current_span().get_span_context()).is_valid:
        record.trace_id = trace.format_trace_id(context.trace_id)
        record.span_id = trace.format_span_id(context.span_id)
    return True
