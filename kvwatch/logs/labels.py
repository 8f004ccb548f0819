"""Reduces what stands around a line to named words, so that two lines can be compared."""

import functools
import re
from collections.abc import Mapping

Labels = dict[str, str]

_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z|[+-]\d\d:?\d\d| ?[AP]M)?"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
# Inside a longer word, such as a file's name, a time is part of the name.
TIME = re.compile(
    r"(?<![\w./-])(?:"
    rf"\d{{4}}[-/]\d\d[-/]\d\d(?:[T ]{_CLOCK})?|\d\d?[/.]\d\d?[/.]\d{{4}}|(?=\d+:\d\d:){_CLOCK}"
    rf"|{_MONTH} +\d\d?(?:, \d{{4}})?|Mon|Tue|Wed|Thu|Fri|Sat|Sun|1\d{{9}}(?:\d{{3}})*(?:\.\d+)?"
    r")(?![\w./-])"
)
_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)")
WORD_CHARACTER = r"""[^\s\[\](){}|,;:="'\\]"""
_WORD = re.compile(rf"""(?:(?<![\w.-])([\w.-]{{1,80}})(?:=|":) ?"?)?({WORD_CHARACTER}+)""")
# What grep puts after a file's name on a line of context.
_CONTEXT_MARK = re.compile(r"-(?:\d+-)?$")
_LONGEST_FIELD = 2000


def of(fields: Mapping[str, str]) -> Labels:
    """Times are left out. A word is named by its `name=`, or else by its place in its field."""
    return {
        f"{field} {name}": word
        for field, text in fields.items()
        for name, word in _words(text[:_LONGEST_FIELD])
    }


def time(fields: Mapping[str, str]) -> str:
    """The first time among them, written so that times sort as text. Empty if there is none."""
    found = next(filter(None, map(_ISO_TIME.search, fields.values())), None)
    return " ".join(found.groups()) if found else ""


@functools.lru_cache(maxsize=1024)
def _words(text: str) -> tuple[tuple[str, str], ...]:
    found = _WORD.findall(_CONTEXT_MARK.sub("", TIME.sub(" ", text)))
    unnamed = [word for name, word in found if not name]
    return (
        *((name, word) for name, word in found if name),
        *((str(place), word) for place, word in enumerate(unnamed)),
    )
