"""Finds the command `kvwatch disable` in a responder's note, with its models and its reason."""

import itertools
import re
import unicodedata
from dataclasses import dataclass, field

from kvwatch.agent.alerting import wording
from kvwatch.agent.alerting.wording import DASHES, POLITE, Reading
from kvwatch.agent.model import model_names

MAX_CHARS = 30_000
_MAX_COMMANDS = 20
_LEAD_CHARS, _TAIL_CHARS = 300, 2000
_MAX_NAME_WORDS = 5
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}

_MARKS = "`'\"*_~\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb()\\[\\]{}<>"
_GAP = rf"(?:[\s,:;/!={_MARKS}{DASHES}-]{{1,9}}|\.)"
# Not inside a word, a path or an address.
_NAME = r"(?<![^\W_])(?<!\w/)k(?:v[ _-]?w|wv|v|w)a(?:tch|ch|th|cth|thc|tc)"
_URGING = rf"(?:{POLITE}|force|go ahead and|(?P<request>(?:can|could|would) you))"
# The last two are names of a secret and of a class of page.
_COMMAND = re.compile(
    rf"{_NAME}(?:{_GAP}{_URGING}){{0,3}}{_GAP}?disable(?![^\W_]|-token|_failed)", re.I
)
_ADDRESSED = re.compile(rf"^[\W_]{{0,9}}{_NAME}\.?{_GAP}(?<!\.)(.{{1,200}})", re.I | re.M)
_BEFORE_NAME = re.compile(
    rf"[ \t{_MARKS}]+|(?:--model[ =]|{POLITE}\b|(?:the|model|on|for)\b)", re.I
)
_SEPARATOR = re.compile(rf"[\s,:;.!={DASHES}-]+")
_AND = re.compile(rf"[ {_MARKS}]*(?:,? ?(?:and|&|\+) |,| )", re.I)
_END_OF_LIST = re.compile(rf"[ {_MARKS}]*(?:$|[\n,:;.!{DASHES}-]|(?:{POLITE}|because)\b)", re.I)
# "Can you disable it?" is no question.
_END_OF_REQUEST = re.compile(rf"^(?:[ ,]|{POLITE}|it|this|the|model)*\?", re.I)
_REASON_LEAD = re.compile(rf"^(?:[\s,:;.!={_MARKS}{DASHES}-]|{POLITE}\b|(?<=--)reason\b)+", re.I)


@dataclass
class Order:
    # Known models, by their exact names. With none, it is for the incident's model.
    models: list[str] = field(default_factory=list)
    # A word in a model's place that is no model's name, and the models that it is near.
    slip: str = ""
    near: list[str] = field(default_factory=list)
    reason: str = ""


@dataclass
class Note:
    # None for a note that is not about the switch.
    reading: Reading | None = None
    orders: list[Order] = field(default_factory=list)


def read(content: str, known: set[str]) -> Note:
    text, orders = _tidied(content), []
    readings: set[Reading | None] = set()
    for command in itertools.islice(_COMMAND.finditer(text), _MAX_COMMANDS):
        lead = text[max(command.start() - _LEAD_CHARS, 0) : command.start()]
        order, rest = _order(text[command.end() : command.end() + _TAIL_CHARS], known)
        if command["request"]:
            rest = _END_OF_REQUEST.sub(".", rest)
        reading = wording.of_command(lead, rest, names_a_model=bool(order.models))
        if lead.rpartition("\n")[2].startswith(">") and "\n" in text:  # someone is being quoted
            reading = Reading.TALK
        readings.add(reading)
        if reading is Reading.ORDER:
            orders.append(order)
    readings = readings or {wording.of_remark(line[1]) for line in _ADDRESSED.finditer(text)}
    return Note(next((reading for reading in Reading if reading in readings), None), orders)


def _tidied(content: str) -> str:
    """Without invisible characters and code fences, and with one kind of space and line end."""
    visible = "".join(c for c in content[:MAX_CHARS] if unicodedata.category(c) != "Cf")
    lines = (" ".join(line.split()) for line in visible.translate(_FULL_WIDTH).splitlines())
    return "\n".join(line for line in lines if not re.fullmatch(r"(```\w*)?", line))


def _order(tail: str, known: set[str]) -> tuple[Order, str]:
    """Also returns what follows the names."""
    order, end = Order(), 0
    names, at = _names(tail, 0, known)
    if names:
        order.models, end = names, at
    elif separator := _SEPARATOR.match(tail, at):
        # After a colon or a dash comes the reason, unless a clause of names does.
        names, at = _names(tail, separator.end(), known)
        if names and _END_OF_LIST.match(tail, at):
            order.models, end = names, at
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
    counts = [len(words)] if whole else range(min(len(words), _MAX_NAME_WORDS), 0, -1)
    for count in counts:
        word = re.sub(rf"[,:;.!{_MARKS}]+$", "", " ".join(words[:count]))
        compare = model_names.near if count == 1 else model_names.respelt
        if near := compare(word, known):
            order.slip, order.near = word, near
            return
