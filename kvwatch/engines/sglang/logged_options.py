"""Reads SGLang's `server_args=` line, which collectors hold in parts once it outgrows 16 KiB."""

import collections
import re
from dataclasses import dataclass
from typing import Any

from kvwatch.logs import labels

# The line holds API keys too, so only these are kept.
_KEPT = re.compile(
    r"disaggregation_(?:mode|transfer_backend|enable_kv_checksum)|served_model_name|model_path"
    r"|page_size|context_length|(?:kv_cache_)?dtype|allow_auto_truncate|kv_canary"
    r"|(?:attn_)?dp_size|dcp_size|enable_dp_attention|tokenizer_worker_num"
    r"|host|port|base_gpu_id|nnodes|node_rank|dist_init_addr|random_seed"
)
_TEXT = r"""'(?:[^'\\]|\\.)*(?:'|\\?$)|"(?:[^"\\]|\\.)*(?:"|\\?$)"""
_TOKEN = re.compile(
    r"""(?:['"](?P<key>\w+)['"]: ?|(?<=[( ])(?P<argument>\w+)=)"""
    rf"(?:(?P<value>{_TEXT}|\w+)(?=[,)}}]))?|{_TEXT}|(?P<open>[(\[{{])|(?P<close>[)\]}}])"
)
_CONSTANTS = {"True": True, "False": False, "true": True, "false": False}
# Every part but a very short one holds one of these.
SIGNS = ("': None, '", "': False", "=None, ", "=False", "'disaggregation_", ", disaggregation_")
_ROLE = re.compile(r"disaggregation_mode(?:': |=)'\w+', '?disaggregation_")
_MAX_PARTS = 1000
_MAX_LINES_APART = 100
_FULL_PART_CHARS = 16_000


@dataclass(frozen=True)
class LoggedOptions:
    values: dict[str, Any]
    # What follows the closing bracket. None if the text ends before it.
    rest: str | None


def parse(text: str) -> LoggedOptions:
    """`text` follows `server_args=`. What is nested in an option, or quoted, is no option."""
    values: dict[str, Any] = {}
    depth = 0
    for token in _TOKEN.finditer(text):
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
            if depth <= 0:
                return LoggedOptions(values, text[token.end() :])
        elif depth == 1 and token["value"]:
            name = token["key"] or token["argument"]
            if _KEPT.fullmatch(name):
                values.setdefault(name, _value(token["value"]))
    return LoggedOptions(values, None)


def _value(written: str) -> Any:
    if written[0] in "'\"":
        return written[1:-1]
    return int(written) if re.fullmatch("[0-9]{1,15}", written) else _CONSTANTS.get(written)


@dataclass(frozen=True)
class Part:
    # How many lines were found before it.
    place: int
    text: str
    fields: dict[str, str]


@dataclass(frozen=True)
class Head(Part):
    """Its text follows `server_args=`."""

    prefix: str
    time: str
    # Joining adds to these.
    options: dict[str, Any]


class Joiner:
    def __init__(self) -> None:
        self.heads: list[Head] = []
        self._parts: collections.deque[Part] = collections.deque(maxlen=_MAX_PARTS)

    def add(self, place: int, text: str, fields: dict[str, str]) -> None:
        self._parts.append(Part(place, text[: 4 * _FULL_PART_CHARS], fields))

    def join(self) -> list[str]:
        """Returns what is wrong with the lines that stay incomplete."""
        problems = []
        if cut := [head for head in self.heads if not self._complete(head)]:
            at = f", at {cut[0].time}" if cut[0].time else ""
            problems.append(f"a server_args line is cut off{at}")
        # With the first option in it, it is some other program's print of them all.
        if any(_ROLE.search(part.text) and "model_path" not in part.text for part in self._parts):
            problems.append("a server_args line lacks its beginning")
        return problems

    def _complete(self, head: Head) -> bool:
        text, parsed = head.text, parse(head.text)
        while parsed.rest is None and (part := self._next_part(head)):
            text += part
            parsed = parse(text)
        head.options.update(parsed.values)
        # After a runtime's cut, a last part of a few characters shows no sign of what it is.
        is_split = len(head.text) > _FULL_PART_CHARS and "disaggregation_mode" in parsed.values
        return parsed.rest is not None or is_split

    def _next_part(self, head: Head) -> str | None:
        """The nearest of the parts whose surroundings are most like the head's."""
        own = labels.of(head.fields).items()
        words = len(head.prefix.split()) if head.prefix[-1:].isspace() else 0
        prefix = re.compile(rf"\s*(?:\S+\s+){{{words - 1}}}\S+\s" if words else r"(?:[^\s'=]*:)?")

        def split(part: Part) -> tuple[str, str]:
            found = prefix.match(part.text) if head.prefix else None
            return (found[0], part.text[found.end() :]) if found else ("", part.text)

        def unlikeness(part: Part) -> tuple[int, int, bool]:
            shared = own & labels.of({"prefix": split(part)[0]} | part.fields).items()
            return -len(shared), abs(part.place - head.place), part.place < head.place

        near = [part for part in self._parts if abs(part.place - head.place) < _MAX_LINES_APART]
        if not near:
            return None
        self._parts.remove(best := min(near, key=unlikeness))
        return split(best)[1]
