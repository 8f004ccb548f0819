"""Tells a responder's order to disable from talk about one.

A wrong disable is an outage, while a refusal is answered and can be put right in seconds. So the
command's own clause may hold only words that are known to mean "go ahead", and the rest of its
sentence none that make it a condition, a ban, a question or a report.
"""

import difflib
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from kvwatch.agent import model_names

# PagerDuty's own limit is far lower.
MAX_CHARS = 30_000
_MAX_COMMANDS = 20
_LEAD_CHARS, _TAIL_CHARS = 300, 2000
_MAX_FIRST_WORDS = 5


def _any(words: str) -> str:
    """A pattern for one of them. An underscore stands for the space in a phrase."""
    return f"(?:{'|'.join(words.split())})".replace("_", " ")


def _phrases(words: str) -> re.Pattern[str]:
    return re.compile(f"{_any(words)}(?: |$)")


_MARKS = "`'\"*_~\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb()\\[\\]{}<>"
_DASHES = "\u2010-\u2015\u2212"
_POLITE = _any("please pls plz kindly now just immediately asap urgently")
_GAP = rf"[\s,:;/{_MARKS}{_DASHES}-]"
_NAME = r"(?<![^\W_])kv[ _-]?watch"
_COMMAND = re.compile(
    rf"{_NAME}(?:{_GAP}{{1,9}}{_POLITE}){{0,3}}{_GAP}{{1,9}}disable(?![^\W_])", re.I
)
_ADDRESSED = re.compile(rf"^[\W_]{{0,9}}{_NAME}{_GAP}{{1,9}}(.{{1,200}})", re.I | re.M)
_SENTENCE_END = re.compile(r"(?<!e\.g)(?<!i\.e)[.!?](?=[\W_]*(?:\s|$))|\n")
_CLAUSE_END = re.compile(rf"[,;:{_DASHES}]|(?:^|\s)-+>?(?:\s|$)|\(")
# A line that plainly goes on in the next.
_UNFINISHED = re.compile(rf"([:,]|\b{_any('not dont never to run use type we i')})$")

_FILLER = _any("ok okay yes yep right hey hi and do go ahead lets run running sudo urgent im i_am")
# What comes before one of these is a clause of its own, with the comma left out.
_JOINT = _any("so then therefore please confirmed leaking leaks")
_GO_AHEAD = re.compile(rf"(?:(?:.* )?{_JOINT} )?(?:(?:{_POLITE}|{_FILLER}|\d+) )*")
_BAN = _any("do_not dont never avoid no_need nobody no_one hold_off not_yet must_not shouldnt")
_BANNED = re.compile(
    rf"^(?:{_any('please pls but and so we you i')} )*{_BAN}\b(?! (?:know|see|think|like|wait))"
    rf"|\b(?:not|dont|never) {_any('run use type write')}\b|^(?:no|not) $"
)
_NOT_NOW = re.compile(
    rf"\b{_any('if unless whether in_case otherwise')}\b"
    rf"|^{_any('when whenever once before should shall maybe perhaps later tomorrow to else')}\b"
    rf"|^after (?:that|we|you|i)\b|^{_any('fyi reminder tip note_that plan')} $"
    rf"|\b{_any('says said ran tried typed wrote used suggests suggested proposed command')} $"
    rf"|\b{_any('example e_g runbook docs options? todo next_steps? fallback last_resort usage')}\b"
    rf"|\b(?:can|could|would|might|may|will) (?:{_any('run use type write try')}\b|$)"
)
# What follows the command makes it the subject of a sentence, puts it off, or takes it back.
_SUBJECT = _phrases(
    "is isnt was wasnt has hasnt had does doesnt can could should shouldnt might may needs means"
    " takes seems fails works command help feature docs syntax yesterday earlier"
)
_PUT_OFF = _phrases(
    "(?:only_)?(?:when|once) after_(?:that|we|you|i|.*_(?:is|are|has|have)) in_case maybe later"
    r" tomorrow tonight at_\d+ in_\d+_?(?:m|min|mins|minutes|h|hours?)"
    " did_(?:not|nothing) didnt wont would wouldnt will_(?:not|be|take|stop|kill|cause|break)"
    " failed_(?:$|with|again|to) worked was_run"
)
_TAKEN_BACK = _phrases(
    "(?:but_)?(?:only_)?if unless not_(?:needed|necessary|required|yet|now) or_(?:not|wait)"
    " just_kidding never_mind (?:do_not|dont)_(?:run|do) right_$"
)
_NARRATES = _phrases("did didnt does doesnt will wont would should could couldnt failed is was has")
_BEFORE_NAME = re.compile(
    rf"[ \t{_MARKS}]+|(?:--model[ =]|{_POLITE}\b|(?:the|model|on|for)\b)", re.I
)
_SEPARATOR = re.compile(rf"[\s,:;.!={_DASHES}-]+")
_AND = re.compile(rf"[ {_MARKS}]*(?:,? ?(?:and|&|\+) |,| )", re.I)
_END_OF_LIST = re.compile(rf"[ {_MARKS}]*(?:$|[\n,:;.!{_DASHES}-]|(?:{_POLITE}|because)\b)", re.I)
_REASON_LEAD = re.compile(rf"^(?:[\s,:;.!={_MARKS}{_DASHES}-]|{_POLITE}\b|(?<=--)reason\b)+", re.I)


@dataclass
class Order:
    # Known models, by their exact names. With none, it is for the incident's model.
    models: list[str] = field(default_factory=list)
    # A word in a model's place that is no model's name, and the models that it is near.
    slip: str = ""
    near: list[str] = field(default_factory=list)
    reason: str = ""


class Reading(Enum):
    ORDER = auto()
    # Its writer may be expecting a disable.
    UNCLEAR = auto()
    TALK = auto()


@dataclass
class Note:
    # None for a note that is not about the switch.
    reading: Reading | None = None
    orders: list[Order] = field(default_factory=list)


def read(content: str, known: set[str]) -> Note:
    text, orders, readings = _tidied(content), [], []
    for command in itertools.islice(_COMMAND.finditer(text), _MAX_COMMANDS):
        lead = text[max(command.start() - _LEAD_CHARS, 0) : command.start()]
        tail = text[command.end() : command.end() + _TAIL_CHARS]
        order, rest = _order(tail, known)
        is_quoted = lead.rpartition("\n")[2].lstrip().startswith(">") and "\n" in text
        before = _clauses_before(lead)
        if _is_plainly_talk(before, rest) or is_quoted:
            readings.append(Reading.TALK)
        elif _is_in_doubt(before[-1], rest, has_name=bool(order.models)):
            readings.append(Reading.UNCLEAR)
        else:
            orders.append(order)
    if orders:
        return Note(Reading.ORDER, orders)
    readings = readings or list(_other_requests(text))
    return Note(Reading.UNCLEAR if Reading.UNCLEAR in readings else next(iter(readings), None))


def _tidied(content: str) -> str:
    """Without invisible characters and code fences, and with one kind of space and line end."""
    visible = "".join(c for c in content[:MAX_CHARS] if unicodedata.category(c) != "Cf")
    lines = (" ".join(line.split()) for line in visible.splitlines())
    return "\n".join(line for line in lines if not re.fullmatch(r"(```\w*)?", line))


def _words(text: str) -> str:
    """In lower case, each followed by one space."""
    joined = re.sub(r"(?<=\w)['\u2019](?=\w)", "", text.casefold())
    return "".join(f"{word} " for word in re.findall(r"[^\W_]+", joined))


def _clauses_before(lead: str) -> list[str]:
    """The command's sentence up to the command. The last clause is its own, and may be empty."""
    *earlier, line = lead.split("\n")
    # The items of a list all depend on its heading.
    if re.match(r"([-*\u2022]|\d+[.)]) ", line):
        heading = next((above for above in reversed(earlier) if above.endswith(":")), "")
        earlier, line = [heading], line.partition(" ")[2]
    if earlier and _UNFINISHED.search(earlier[-1].casefold().replace("'", "")):
        line = f"{earlier[-1]} {line}"
    sentence = re.sub(r"(?<!\w)@(?=\w)\S+ ", " ", _SENTENCE_END.split(line)[-1])
    return [_words(clause) for clause in _CLAUSE_END.split(sentence)]


def _is_question(rest: str) -> bool:
    sentence_end = _SENTENCE_END.search(rest)
    if not (sentence_end and sentence_end[0] == "?"):
        return False
    return len(_CLAUSE_END.split(rest[: sentence_end.start()])) == 1


def _is_plainly_talk(before: list[str], rest: str) -> bool:
    is_marked = any(_BANNED.search(clause) or _NOT_NOW.search(clause) for clause in before)
    return is_marked or (bool(before[-1]) and _is_question(rest))


def _is_in_doubt(lead: str, rest: str, *, has_name: bool) -> bool:
    first, *later = map(_words, _CLAUSE_END.split(_SENTENCE_END.split(rest)[0]))
    first = re.sub(rf"^(?:{_POLITE} )*", "", first)
    return bool(
        not _GO_AHEAD.fullmatch(lead)
        or _is_question(rest)
        or (_SUBJECT.match(first) and not has_name)
        or _PUT_OFF.match(first)
        or any(map(_TAKEN_BACK.match, (first, *later)))
    )


def _order(tail: str, known: set[str]) -> tuple[Order, str]:
    """Also returns what follows the names."""
    order, end = Order(), 0
    names, at = _names(tail, 0, known)
    if names:
        order.models, end = names, at
    elif separator := _SEPARATOR.match(tail, at):
        # After a colon or a dash comes the reason, unless nothing but names does.
        names, at = _names(tail, separator.end(), known)
        if not _words(_REASON_LEAD.sub("", tail[at:].partition("\n")[0])):
            order.models, end = names, at if names else 0
        elif not names:
            _note_slip(order, tail[at:].partition("\n")[0], known, whole=True)
    else:
        _note_slip(order, tail[at:].partition("\n")[0], known, whole=False)
    order.reason = " ".join(_REASON_LEAD.sub("", tail[end:]).split()).rstrip("`\"'*")
    return order, tail[end:]


def _names(text: str, start: int, known: set[str]) -> tuple[list[str], int]:
    """The known names at `start`, and where they end. With none, where the first word begins."""
    first, end = _name(text, start, known)
    if first is None:
        return [], end
    names, complete = [first], ([first], end)
    while joint := _AND.match(text, end):
        name, end = _name(text, joint.end(), known)
        if name is None:
            break
        names = [*names, name]
        # In "A, B takes over" only A is to go.
        if _END_OF_LIST.match(text, end):
            complete = (names, end)
    return complete


def _name(text: str, at: int, known: set[str]) -> tuple[str | None, int]:
    while True:
        if name := model_names.at(text, at, known):
            return name, at + len(name)
        if not (filler := _BEFORE_NAME.match(text, at)):
            return None, at
        at = filler.end()


def _note_slip(order: Order, line: str, known: set[str], *, whole: bool) -> None:
    words = line.split()
    counts = [len(words)] if whole else range(min(len(words), _MAX_FIRST_WORDS), 0, -1)
    for count in counts:
        word = re.sub(rf"[,:;.!{_MARKS}]+$", "", " ".join(words[:count]))
        compare = model_names.near if count == 1 else model_names.respelt
        if near := compare(word, known):
            order.slip, order.near = word, near
            return


def _other_requests(text: str) -> Iterator[Reading]:
    """Lines addressed to kvwatch with the command mistyped, in other words, or to enable."""
    for line in _ADDRESSED.finditer(text):
        said = re.sub(rf"^(?:{_POLITE} )*", "", _words(line[1]))
        first, *others = said.split()[:_MAX_FIRST_WORDS] or [""]
        if _NARRATES.match(said) or first in ("disabled", "disables", "disabling", "enabled"):
            continue
        if first == "enable" or ("disable" in others and _BANNED.match(said)):
            yield Reading.TALK
        elif "disable" in others or difflib.get_close_matches(first, ["disable"], cutoff=0.75):
            yield Reading.UNCLEAR
