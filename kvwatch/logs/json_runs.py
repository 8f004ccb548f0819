"""Thins out runs of JSON records, be they an array's items or documents of their own.

Only whole and valid records are left out, so what remains is as sound, or as damaged, as before.
"""

import itertools
import json
import re
from collections.abc import Iterator

from kvwatch.logs import skim
from kvwatch.logs.records import is_named_value

# Some writers escape these characters, which the wanted words may hold.
_ESCAPES = ("\\u0027", "\\u003d", "\\u003D")
# journald writes a line that has colour codes as an array of its bytes.
_BYTES = re.compile(r"\[\s*\d+,\s*\d+,\s*\d+,")
_BETWEEN = re.compile(r"[}\]](,\s{0,200}|\r?\n)(?=[{\[]\s*[{\[\"\d])")
_OPENING = re.compile(r'\{\s*"[^"]{1,80}"')
_DECODER = json.JSONDecoder()
# It keeps no object.
_VALIDATOR = json.JSONDecoder(object_pairs_hook=len)
# Fewer, or a list of names and values, may be the fields of one record.
_SHORTEST_RUN = 16
# A longer one may hold a run of its own.
_LONGEST_RECORD = 1 << 14
_MAX_FALSE_STARTS = 32


def is_encoded(text: str) -> bool:
    """Whether it may hold wanted words that show only once it is parsed."""
    has_escape = "\\" in text and any(text.rfind(escape) >= 0 for escape in _ESCAPES)
    return has_escape or bool(_BYTES.search(text))


def spans(text: str, picker: skim.Skim) -> Iterator[tuple[int, int]]:
    """The stretches of `text` that are left."""
    kept = false_starts = 0
    at = 0 if "{" in text or text.rfind("],") >= 0 else len(text)
    is_even = True
    while false_starts < _MAX_FALSE_STARTS and (between := _BETWEEN.search(text, at)):
        starts = _even_run(text, between.end(), between[1]) if is_even else []
        is_even = bool(starts)
        starts = starts or _run(text, between.end(), between[1])
        false_starts += len(starts) == 1
        at = starts[-1]
        if len(starts) <= _SHORTEST_RUN or is_named_value(_DECODER.raw_decode(text, starts[0])[0]):
            continue
        # A record that begins a line takes its indentation with it.
        if "\n" in between[1] and (indent := len(between[1].rpartition("\n")[2])):
            starts = [start - indent for start in starts]
        run = text[starts[0] : starts[-1]]
        records = [text[start:end] for start, end in itertools.pairwise(starts)]
        encoded = {p for p, r in enumerate(records) if is_encoded(r)} if is_encoded(run) else set()
        yield kept, starts[0]
        for place in picker.needed(records, run, encoded):
            yield starts[place], starts[place + 1]
        kept = starts[-1]
    yield kept, len(text)


def _even_run(text: str, at: int, separator: str) -> list[int]:
    """As `_run`, in one parse, where the rest of the text is records that all begin alike."""
    if not (opening := _OPENING.match(text, at)):
        return []
    # Each lacks its opening, and the last may be cut.
    records = text[opening.end() :].split(separator + opening[0])[:-1]
    lengths = list(map(len, records))
    if len(records) < _SHORTEST_RUN or max(lengths) > _LONGEST_RECORD:
        return []
    try:
        # No string can hold a line break, so a split inside one does not parse.
        parsed = _VALIDATOR.decode(f"[{opening[0]}" + f",\n{opening[0]}".join(records) + "]")
    except (ValueError, RecursionError):
        return []
    widths = map((len(separator) + len(opening[0])).__add__, lengths)
    return list(itertools.accumulate(widths, initial=at)) if len(parsed) == len(records) else []


def _run(text: str, at: int, separator: str) -> list[int]:
    """Where each record starts that `separator` follows, and then where the rest does."""
    starts, decode, width = [at], _DECODER.raw_decode, len(separator)
    try:
        while text[at] in "{[":
            end = decode(text, at)[1]
            if end - at > _LONGEST_RECORD or not text.startswith(separator, end):
                break
            starts.append(at := end + width)
    except (ValueError, IndexError, RecursionError):
        pass
    return starts
