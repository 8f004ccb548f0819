"""Picks out of a file the lines that show an SGLang engine starting, serving and stopping."""

import collections
import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from kvwatch.core.errors import InputError
from kvwatch.logs import files, labels
from kvwatch.logs.labels import Labels
from kvwatch.logs.records import Line, Wanted
from kvwatch.logs.search import search
from kvwatch.survey import logged_options


class Kind(IntEnum):
    """In the order in which an engine logs them."""

    OPTIONS = 1
    ALLOCATED = 2
    SHORT = 3
    POOL = 4
    READY = 5
    CANARY = 6
    SKIPPED = 7
    SERVING = 8
    STOPPED = 9


_NUMBER = r"[0-9]{1,15}"
_LINES = {
    Kind.OPTIONS: r"""server_args=(?=\w*Args\(|\{['"]|[\w{]{0,10}$)""",
    Kind.ALLOCATED: r"KV Cache (?:is allocated|VA upper bound)\.(?: dtype: torch\.(?P<dtype>\w+),)?"
    rf" #tokens: (?P<tokens>{_NUMBER})(?P<sizes>(?:, \w+ size: [0-9.]+ GB)*)",
    Kind.SHORT: rf"KV pool holds (?P<pool>{_NUMBER}) tokens,"
    rf" fewer than --context-length (?P<context>{_NUMBER})\.",
    Kind.POOL: rf"max_total_num_tokens=(?:(?P<pool>{_NUMBER}),(?: \w+=[\w.-]+,){{0,12}}?"
    rf" context_len=(?P<context>{_NUMBER})(?![\w.])(?P<more>, (?:\w+=[0-9.]+(?: GB)?)?)?)?",
    Kind.READY: r"The server is fired up and ready to roll!",
    Kind.CANARY: rf"\[canary\] step=\d+ protected_tokens=(?P<tokens>(?!0){_NUMBER})",
    Kind.SKIPPED: r"KV checksum skipped",
    Kind.SERVING: r"(?:Prefill|Decode) batch(?: \[\d+\])?[,.] #",
    Kind.STOPPED: r"SIG(?:TERM|QUIT) received|Received (?:sigquit|SIGQUIT)|INFO: +Shutting down",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _LINES.items()}
_BEGINNINGS = {
    "server_args": Kind.OPTIONS,
    "KV Cache ": Kind.ALLOCATED,
    "KV pool holds": Kind.SHORT,
    "max_total_num_tokens": Kind.POOL,
    "The server is fired": Kind.READY,
    "[canary]": Kind.CANARY,
    "KV checksum skipped": Kind.SKIPPED,
    "Prefill batch": Kind.SERVING,
    "Decode batch": Kind.SERVING,
    "SIGTERM received": Kind.STOPPED,
    "SIGQUIT received": Kind.STOPPED,
    "Received sigquit": Kind.STOPPED,
    "Received SIGQUIT": Kind.STOPPED,
    "INFO:     Shutting down": Kind.STOPPED,
}
_BEGINNING = re.compile("|".join(map(re.escape, _BEGINNINGS)))
# What is left of the options or of the pool's line when its beginning is elsewhere.
_POOL_END = re.compile(r"max_running_requests=\d+, context_len=|, available_[gc]pu_mem=")
_OPTIONS_END = re.compile(r"disaggregation_mode(?:': |=)'\w+', '?disaggregation_")
_OPTIONS_PART = r"': None, '|': False|=None, |=False|'disaggregation_|, disaggregation_"
_STAMP = re.compile(
    r"\[(?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)(?:[.,]\d+)?(?P<rank>(?: [A-Z_]+\d+)*)\]"
)


def _is_frequent(text: str) -> bool:
    if beginning := _BEGINNING.search(text):
        return _BEGINNINGS[beginning[0]] in (Kind.SERVING, Kind.CANARY, Kind.SKIPPED)
    return bool(_STAMP.search(text))


_WANTED = Wanted(
    words=re.compile(f"{_BEGINNING.pattern}|{_POOL_END.pattern}|{_OPTIONS_PART}"),
    is_frequent=_is_frequent,
    # SGLang quotes whatever a client sent, and logs requests under these names.
    quoting=re.compile(
        rf"""{_STAMP.pattern}[^'"]{{0,2000}}['"]|(?:Receive|Finish)(?: OpenAI)?: obj="""
        r"|request\.(?:received|finished)[.\w]*"
    ),
    member="max_total_num_tokens",
)
_PROCESS = re.compile(r" PID\d+")
# Ray takes lines that differ only in their numbers for copies, and shows one of them.
_FOLDED = re.compile(r"\[repeated \d+x")
_MAX_EVENTS = 100_000
_MAX_PARTS = 1000
_MAX_DETECTOR_LINES = 2000
_MAX_LABELS, _MAX_VALUES = 200, 2000
_MAX_MESSAGES_IN_LINE = 64
_LONGEST_PREFIX = 8000
# Runtimes cut lines at 16 KiB, and a last part of a few characters shows no sign of what it is.
_PART_CHARS = 16_000


@dataclass(frozen=True)
class Event:
    kind: Kind
    time: str
    # Such as "DP1 TP0".
    rank: str
    labels: Labels
    values: dict[str, Any]


@dataclass
class Log:
    events: list[Event] = field(default_factory=list)
    # For each label and value among the lines of served batches, the time of the earliest.
    serving: dict[str, dict[str, str]] = field(default_factory=dict)
    first_served: str = ""
    saved_infos: list[dict[str, Any]] = field(default_factory=list)
    # Why the file may hold more than was understood.
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Part:
    """Of an options line. `place` counts the lines that were found before it."""

    place: int
    prefix: str
    text: str
    fields: dict[str, str]
    event: Event | None = None


def read(path: str, encoding: str = files.DEFAULT_ENCODING) -> Log:
    reader = _Reader(files.display_name(path))
    reader.log.doubts += search(path, _WANTED, reader.take, encoding)
    reader.join_options()
    return reader.log


class _Reader:
    def __init__(self, name: str) -> None:
        self.log = Log()
        self._name = name
        self._place = 0
        self._detector_lines = 0
        self._cut: list[_Part] = []
        self._parts: collections.deque[_Part] = collections.deque(maxlen=_MAX_PARTS)

    def take(self, line: Line) -> None:
        self._place += 1
        if len(self.log.events) + len(self.log.saved_infos) > _MAX_EVENTS:
            raise InputError(
                f"{self._name} has more start-up lines than the limit of {_MAX_EVENTS}"
            )
        if line.document is not None:
            self.log.saved_infos.append(line.document)
            return
        text, at, found = line.text, 0, False
        # Where a progress bar or a crash has left a line unfinished, the next follows on it.
        for _ in range(_MAX_MESSAGES_IN_LINE):
            if not (beginning := _BEGINNING.search(text, at)):
                break
            kind, at = _BEGINNINGS[beginning[0]], beginning.end()
            if match := _PATTERNS[kind].match(text, beginning.start()):
                found |= self._take_message(kind, match, line)
        if found:
            return
        if _POOL_END.search(text):
            self._doubt("a line of a pool's size lacks its beginning")
        elif not _STAMP.search(text):
            self._parts.append(_Part(self._place, "", text[: 4 * _PART_CHARS], line.fields))

    def _take_message(self, kind: Kind, match: re.Match[str], line: Line) -> bool:
        before = line.text[: match.start()]
        if len(before) > _LONGEST_PREFIX:
            before = before[: _LONGEST_PREFIX // 2] + before[-_LONGEST_PREFIX // 2 :]
        stamps = list(_STAMP.finditer(before))
        lead = before[stamps[-1].end() :] if stamps else before
        if before[-1:] == "_":
            return False
        prefix = (before[: stamps[-1].start()] if stamps else before).partition("\r")[0]
        time = stamps[-1]["time"] if stamps else labels.time({"prefix": prefix} | line.fields)
        if kind is Kind.SERVING:
            self._note_serving(labels.of({"prefix": prefix} | line.fields), time)
            return True

        values: dict[str, Any] = match.groupdict()
        rest: str | None = line.text[match.end() :]
        if kind is Kind.OPTIONS:
            if not stamps and len(rest or "") <= len("ServerArgs"):  # a line of a traceback
                return False
            parsed = logged_options.parse(line.text[match.end() :])
            values, rest = parsed.values, parsed.rest
        elif kind is Kind.POOL and not values["pool"]:
            # Other lines name the same figure in passing.
            if stamps and lead.strip():
                return False
            self._doubt("a line of a pool's size is cut off or damaged", time)
            return True
        elif kind in (Kind.CANARY, Kind.SKIPPED):
            self._detector_lines += 1
            if self._detector_lines > _MAX_DETECTOR_LINES:
                return True
        fields = {"prefix": prefix} | line.fields
        if rest and kind in (Kind.OPTIONS, Kind.POOL, Kind.ALLOCATED, Kind.READY):
            fields["suffix"] = rest.partition("\r")[0]
            if kind in (Kind.OPTIONS, Kind.POOL) and _FOLDED.search(rest):
                self._doubt("Ray has left out other engines' lines; set RAY_DEDUP_LOGS=0")
        rank = _PROCESS.sub("", stamps[-1]["rank"]).strip() if stamps else ""
        event = Event(kind, time, rank, labels.of(fields), values)
        self.log.events.append(event)
        if kind is Kind.OPTIONS and rest is None:
            self._cut.append(_Part(self._place, prefix, line.text[match.end() :], fields, event))
        return True

    def _note_serving(self, around: Labels, time: str) -> None:
        log = self.log
        if time and not "" < log.first_served <= time:
            log.first_served = time
        for name, value in around.items():
            if name in log.serving or len(log.serving) < _MAX_LABELS:
                times = log.serving.setdefault(name, {})
                if value in times or len(times) < _MAX_VALUES:
                    times[value] = min(times.get(value, time), time)

    def _doubt(self, why: str, time: str = "") -> None:
        if not any(doubt.startswith(why) for doubt in self.log.doubts):
            self.log.doubts.append(f"{why}, at {time}" if time else why)

    def join_options(self) -> None:
        """The line is longer than a runtime's 16 KiB, so collectors often hold it in parts."""
        for head in self._cut:
            assert head.event
            text, parsed = head.text, logged_options.parse(head.text)
            while parsed.rest is None and (part := self._next_part(head)):
                text += part
                parsed = logged_options.parse(text)
            head.event.values.update(parsed.values)
            is_split = len(head.text) > _PART_CHARS and "disaggregation_mode" in parsed.values
            if parsed.rest is None and not is_split:
                self._doubt("a server_args line is cut off", head.event.time)
        if any(_OPTIONS_END.search(p.text) and "model_path" not in p.text for p in self._parts):
            self._doubt("a server_args line lacks its beginning")

    def _next_part(self, head: _Part) -> str | None:
        """The nearest of the parts whose surroundings are most like the head's."""
        own = labels.of(head.fields).items()
        words = len(head.prefix.split()) if head.prefix[-1:].isspace() else 0
        prefix = re.compile(rf"(?:\s*\S+){{{words}}}\s" if words else r"(?:[^\s'=]*:)?")

        def split(part: _Part) -> tuple[str, str]:
            found = prefix.match(part.text) if head.prefix else None
            return (found[0], part.text[found.end() :]) if found else ("", part.text)

        def unlikeness(part: _Part) -> tuple[int, int, bool]:
            shared = own & labels.of({"prefix": split(part)[0]} | part.fields).items()
            return -len(shared), abs(part.place - head.place), part.place < head.place

        near = [part for part in self._parts if abs(part.place - head.place) < _MAX_PARTS // 10]
        if not near:
            return None
        self._parts.remove(best := min(near, key=unlikeness))
        return split(best)[1]
