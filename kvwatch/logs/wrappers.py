"""Takes off what terminals, container runtimes and log collectors put around a program's lines."""

import json
import re
from dataclasses import dataclass
from typing import Any

from kvwatch.core.errors import InputError
from kvwatch.logs.files import MAX_LINE_CHARS, for_json

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_RFC3339 = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG_TIME = r"[A-Z][a-z]{2} +\d{1,2} \d\d:\d\d:\d\d(?:\.\d+)?"
# Tried in this order. Each may name the `source`, give a `time`, or mark a `partial` line.
_PREFIXES = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<time>{_RFC3339}) (?P<stream>stdout|stderr) (?:(?P<partial>P)|F)(?: |$)",  # CRI
        rf"(?:{_SYSLOG_TIME}|(?P<time>{_RFC3339}))"  # syslog and journald
        r" (?P<source>[\w.-]+ [\w.@-]+)(?:\[\d+\])?: ",
        rf"(?P<time>{_RFC3339})[ \t]",  # --timestamps
        r"\[(?P<source>pod/[\w./-]+)\] ",  # kubectl --prefix
        r"(?P<source>[A-Za-z][\w.@-]*) +\| ?",  # Compose
        r"(?P<source>[a-z][a-z0-9.-]*(?: [a-z][a-z0-9.-]*){1,2}) (?=\[\d{4}-|\{\")",  # stern
    )
]
# SGLang's own prefix. It may follow a progress bar that left its line unfinished.
_STAMP = re.compile(
    r"""[^'"{]{0,300}?\[(?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:[.,]\d+)?)"""
    r"(?P<rank>(?: [A-Z_]+\d+)*)\] ?"
)
_TEXT_KEYS = ("log", "message", "MESSAGE", "msg", "textPayload", "line", "@message", "_msg", "body")
_NESTS = ("kubernetes", "jsonPayload", "resource", "labels", "_source")
_POD_KEYS = ("pod_name", "pod", "_HOSTNAME", "logStreamName")
_CONTAINER_KEYS = ("container_name", "container", "CONTAINER_NAME", "_SYSTEMD_UNIT")
_TIME_KEYS = ("time", "timestamp", "@timestamp")
# Docker cuts lines into parts of this many bytes.
_DOCKER_PART_BYTES = 16384
_MAX_LAYERS = 8


@dataclass
class Entry:
    """One line as its program wrote it."""

    text: str
    # The pod or container, where the log holds several.
    source: str = ""
    time: str | None = None
    # None unless the line had SGLang's prefix; there it is such as "DP1 TP0", or empty.
    rank: str | None = None
    # The text parsed, where it is JSON.
    document: Any = None
    # The JSON objects that held the text, outermost first.
    wrappers: tuple[dict[str, Any], ...] = ()


def _parse(text: str) -> Any:
    is_json = text.lstrip().startswith(("{", "[{"))
    try:
        # A final comma is left by an array that has one item a line.
        return json.loads(for_json(text.rstrip(", "))) if is_json else None
    except (ValueError, RecursionError):
        return None


def _first_text(document: dict[str, Any], keys: tuple[str, ...], depth: int = 2) -> str | None:
    for key in keys:
        if isinstance(value := document.get(key), str):
            return value
    for key in _NESTS if depth else ():
        nested = document.get(key)
        if isinstance(nested, dict) and (found := _first_text(nested, keys, depth - 1)):
            return found
    return None


class Unwrapper:
    """Serves one file, as it remembers the lines that a runtime has cut into parts."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, str], list[str]] = {}
        self._held_chars = 0

    @property
    def unfinished(self) -> int:
        """Lines whose last part has not come."""
        return len(self._parts)

    def unwrap(self, line: str) -> Entry | None:
        """None while the rest of the line is still to come."""
        entry = Entry(line.rstrip("\r\n").lstrip("\ufeff\x00\x1e"))
        for _ in range(_MAX_LAYERS):
            if "\x1b" in entry.text:
                entry.text = _COLOUR.sub("", entry.text)
            entry.document = _parse(entry.text)
            peeled = self._peel_json(entry) if entry.document else self._peel_prefix(entry)
            if peeled is None:
                return None
            if not peeled:
                break
        if entry.document is None and (stamp := _STAMP.match(entry.text)):
            entry.time, entry.rank = stamp["time"], stamp["rank"].strip()
            entry.text = entry.text[stamp.end() :]
            entry.document = _parse(entry.text)
        return entry

    def _peel_prefix(self, entry: Entry) -> bool | None:
        for prefix in _PREFIXES:
            if match := prefix.match(entry.text):
                found = match.groupdict()
                entry.text = entry.text[match.end() :]
                entry.time = found.get("time") or entry.time
                entry.source = " ".join(filter(None, [entry.source, found.get("source")]))
                if stream := found.get("stream"):
                    return self._join(entry, stream, partial=bool(found["partial"]))
                return True
        return False

    def _peel_json(self, entry: Entry) -> bool | None:
        wrapper = entry.document
        text = _first_text(wrapper, _TEXT_KEYS) if isinstance(wrapper, dict) else None
        if text is None:
            return False
        entry.text, entry.wrappers = text.rstrip("\r\n"), (*entry.wrappers, wrapper)
        entry.time = _first_text(wrapper, _TIME_KEYS) or entry.time
        names = [_first_text(wrapper, keys) for keys in (_POD_KEYS, _CONTAINER_KEYS)]
        entry.source = " ".join(filter(None, [entry.source, *names]))
        if "log" not in wrapper or "stream" not in wrapper:
            return True
        # A part that ends inside a character is a few bytes short or long once decoded.
        size = len(text.encode(errors="replace"))
        partial = not text.endswith("\n") and abs(size - _DOCKER_PART_BYTES) <= 16
        return self._join(entry, str(wrapper["stream"]), partial=partial)

    def _join(self, entry: Entry, stream: str, *, partial: bool) -> bool | None:
        key = (entry.source, stream)
        if partial:
            self._parts.setdefault(key, []).append(entry.text)
            self._held_chars += len(entry.text)
            if self._held_chars > MAX_LINE_CHARS:
                raise InputError("the log has a line longer than the limit of 64 Mi characters")
            return None
        earlier = "".join(self._parts.pop(key, ()))
        self._held_chars -= len(earlier)
        entry.text = earlier + entry.text
        return True
