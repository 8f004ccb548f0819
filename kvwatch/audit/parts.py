"""Joins the parts into which container runtimes cut a long line."""

import re
from typing import Any

from kvwatch.core.messages import InputError
from kvwatch.logs.files import MAX_LINE_CHARS

_CRI = re.compile(
    r"""(?P<source>[^{"']{0,300}?)\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)"""
    r" (?P<stream>stdout|stderr) (?:(?P<partial>P)|F)(?: |$)"
)
_DOCKER_PART_BYTES = 16384


class Parts:
    def __init__(self) -> None:
        self._parts: dict[tuple[str, ...], list[str]] = {}
        self._held_chars = 0

    @property
    def unfinished(self) -> int:
        """Lines whose last part has not come."""
        return len(self._parts)

    def join_line(self, line: str) -> str | None:
        """None while the rest of the line is still to come."""
        if " std" not in line[:400] or not (cri := _CRI.match(line)):
            return line
        text = line[cri.end() :].rstrip("\r\n")
        whole = self._join((cri["source"], cri["stream"]), text, partial=bool(cri["partial"]))
        return None if whole is None else cri[0] + whole

    def join_field(self, text: str, siblings: dict[str, Any]) -> str | None:
        """For the `log` field of Docker's JSON."""
        # A part that ends inside a character is a few bytes short or long once decoded.
        size = len(text.encode(errors="replace"))
        partial = not text.endswith("\n") and abs(size - _DOCKER_PART_BYTES) <= 16
        names = ("stream", "container", "pod")
        source = (str(v) for key, v in siblings.items() if any(name in key for name in names))
        return self._join(tuple(source), text, partial=partial)

    def _join(self, key: tuple[str, ...], text: str, *, partial: bool) -> str | None:
        if partial:
            self._parts.setdefault(key, []).append(text)
            self._held_chars += len(text)
            if self._held_chars > MAX_LINE_CHARS:
                raise InputError("the log has a line longer than the limit of 64 Mi characters")
            return None
        earlier = "".join(self._parts.pop(key, ()))
        self._held_chars -= len(earlier)
        return earlier + text
