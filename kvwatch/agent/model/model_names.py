"""Which model a name that someone typed may have meant."""

import collections
import difflib
import functools
import re
import unicodedata
from collections.abc import Collection

from kvwatch.core.messages import printable

MAX_MODEL_CHARS = 500
_MAX_LISTED = 5
# One wrong letter in seven.
_LIKENESS = 0.85
_SHORTEST_PART = 3
_MAX_WORDS = 6
_WORD = re.compile(r"[^\W_]+")
# Punctuation between letters is part of a name, as in GLM-5.3.
_IN_PROSE = re.compile(r"/?\w+(?:[-./@+]\w+)*")
_GOES_ON = re.compile(r"[-./@+_]?[^\W_]")
# A disable compares its name with every known one, and waits for that.
_remembered = functools.lru_cache(maxsize=1 << 15)


@_remembered
def letters(name: str) -> str:
    """What is left of a name without its case, spaces and punctuation."""
    return "".join(_words(name))


@_remembered
def spellings(model: str) -> frozenset[str]:
    """The `letters` of the name, with and without its owner or folder."""
    return frozenset({letters(model), letters(_last_part(model))} - {""})


def respelt(name: str, known: Collection[str]) -> list[str]:
    """The known models that differ from an unknown name only in case, punctuation or owner."""
    if name in known:
        return []
    whole, own = letters(name), spellings(name)
    return sorted(m for m in known if whole in spellings(m) or letters(m) in own)


def near(name: str, known: Collection[str]) -> list[str]:
    """Those `respelt`, or else those that an unknown name mistypes, shortens or adds to."""
    if name in known:
        return []
    return respelt(name, known) or sorted(m for m in known if _resembles(name, m))


def at(text: str, start: int, known: Collection[str]) -> str | None:
    """The longest known name that stands there exactly, and is not part of a longer word."""
    found = (m for m in known if text.startswith(m, start))
    whole = [m for m in found if m and not _GOES_ON.match(text, start + len(m))]
    return max(whole, key=len, default=None)


def within(text: str, known: Collection[str]) -> list[str]:
    """The known models that a person's words name, in any of their `spellings`."""
    by_spelling = collections.defaultdict(set)
    for model in known:
        for spelling in spellings(model):
            by_spelling[spelling].add(model)
    words = list(_IN_PROSE.finditer(text))
    found: set[str] = set()
    taken = 0
    for place, word in enumerate(words):
        if word.start() < taken:
            continue
        exact = at(text, word.start(), known)
        end, models = (word.start() + len(exact), {exact}) if exact else (0, set())
        for last in words[place : place + _MAX_WORDS]:
            spelt = by_spelling.get(letters(text[word.start() : last.end()]))
            if spelt and last.end() > end:
                end, models = last.end(), spelt
        found |= models
        taken = end
    return sorted(found)


def listed(models: Collection[str], joiner: str = "or") -> str:
    names = [printable(name) for name in sorted(models)[:_MAX_LISTED]]
    if more := len(models) - len(names):
        names.append(f"{more} more")
    return f" {joiner} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


@_remembered
def _words(name: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", name).casefold()))


@_remembered
def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def _resembles(name: str, model: str) -> bool:
    last, their_last = _last_part(name), _last_part(model)
    if _begin_alike(_words(name), _words(model)) or _begin_alike(_words(last), _words(their_last)):
        return True
    # Two models of one owner would be alike for the owner's sake, so the last parts must be too.
    own, theirs, whole = letters(last), letters(their_last), letters(name)
    return (len(whole) >= _SHORTEST_PART and _are_alike(own, theirs, 0.6)) and (
        _are_alike(own, theirs, _LIKENESS) or _are_alike(whole, letters(model), _LIKENESS)
    )


def _begin_alike(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    shared = one[: len(other)]
    return shared == other[: len(one)] and len("".join(shared)) >= _SHORTEST_PART


def _are_alike(one: str, other: str, likeness: float) -> bool:
    # Each letter that the other lacks lowers the likeness, and this is far quicker to count.
    shared = len(one) - len(set(one).difference(other))
    if shared < len(one) and 2 * shared / (len(one) + len(other)) < likeness:
        return False
    is_shuffled = len(one) >= _SHORTEST_PART and sorted(one) == sorted(other)
    cutoff = min(likeness, 0.65) if is_shuffled else likeness
    return bool(one and difflib.get_close_matches(one, [other], cutoff=cutoff))
