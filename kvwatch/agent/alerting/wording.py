"""Tells an order to disable from talk about one, by the English around the command.

A wrong disable is an outage, while a refusal is answered and can be put right in seconds. So the
command's own clause may hold only words that are known to mean "go ahead", and the rest of its
sentence none that make it a condition, a ban, a question or a report.
"""

import difflib
import re
from enum import Enum, auto


class Reading(Enum):
    """Where a note has several, the first counts."""

    ORDER = auto()
    # Its writer may be expecting a disable.
    UNCLEAR = auto()
    TALK = auto()


def _any(choices: str) -> str:
    """A pattern for one of them. An underscore stands for the space in a phrase."""
    return f"(?:{'|'.join(choices.split())})".replace("_", " ")


def _phrases(choices: str) -> re.Pattern[str]:
    return re.compile(f"{_any(choices)}(?: |$)")


DASHES = "\u2010-\u2015\u2212"
POLITE = _any("please pls plz kindly now just immediately asap urgently")
_MAX_FIRST_WORDS = 5
_SENTENCE_END = re.compile(r"(?<!e\.g)(?<!i\.e)[.!?](?=\W{0,9}(?:\s|$))|\n")
_CLAUSE_END = re.compile(rf"[,;{DASHES}]|(?<!\d):|:(?!\d)|(?:^|\s)-+>?(?:\s|$)|\(")
_CLOCK = r"\[?\d\d?:\d\d(?::\d\d)?(?: ?(?:[ap]m|utc|z)\b)?\]?"
_LIST_ITEM = re.compile(rf"([-*\u2022]|\d+[.)]|{_CLOCK}) ", re.I)
# What a chat or a shell puts before a line: a name and the time, or a prompt.
_PASTED = re.compile(rf"^(?:(?:[A-Z][\w.'-]* ){{0,3}}(?i:{_CLOCK})|<\w+>|\S+@\S+ \S+ [$%#]) ")
_TIMED_LINE = re.compile(rf"^\W?{_CLOCK}", re.I | re.M)
_UNFINISHED_LINE = re.compile(rf"([:,]|\b{_any('not dont never to run use type we i')})$")

# The rest are matched against a clause's `_words`.
_FILLER = _any(
    "ok okay ack acked yes yep right agreed approved sorry hey hi oh oh_no omg shit fuck damn wtf"
    r" and but do go ahead lets run sudo urgent im i_am we_are again retry (?:sev|p)?\d+"
    " running doing issuing executing sending triggering escalating"
    " (?<!do_)(?:we|i)_(?:must|(?:need|have)_to) must need_to going_to gonna (?:its_)?time_to"
)
# What comes before one of these is a clause of its own, with the comma left out.
_JOINT = _any(
    "so then therefore please confirmed leaking leaks leak real (?:in|from)_(?:the_)?outputs?"
)
_GO_AHEAD = re.compile(rf"(?:(?:.* )?{_JOINT} )?(?:(?:{POLITE}|{_FILLER}) )*")
# They only sound like conditions or reports.
_IDIOM = re.compile(
    _any(
        r"in_case_(?:$|it_?i?s_(?:real|a_leak)) ^to_be_(?:safe|sure) ^even_if ^if_in_doubt"
        r" ^whether_or_not not_sure_(?:if|whether|what|why|how) ^before_it_(?:gets|spreads)"
        r" (?:per|following)_(?:the_)?(?:runbook|docs) no_other_option once_and_for_all"
    )
)
_BAN = _any("do_not dont never avoid no_need not not_yet hold_off shouldnt wouldnt against")
_BANNED = re.compile(
    rf"\b{_BAN} (?:{_any('ever to for do run use type write this that it yet just')} )*$"
    rf"|\b{_any('nobody no_one')} (?:should )?run\b"
)
_NOT_NOW = re.compile(
    rf"\b{_any('if unless whether in_case otherwise')}\b"
    rf"|^{_any('when whenever once should shall maybe perhaps later tomorrow else as_soon_as')}\b"
    rf"|^after (?:that|we|you|i)\b|^{_any('fyi reminder tip plan idea question')} $"
    rf"|\b{_any('says said ran tried typed wrote used considering consider')} $"
    rf"|\b{_any('example e_g todo fallback last_resort usage timeline post_?mortem')}\b"
    rf"|\b{_any('suggest(?:s|ed|ion)? propos(?:e|es|ed|al)')}\b"
    rf"|\b(?:can|could|would|might|may|will) (?:{_any('run use type write try')}\b|$)"
)
# These lead up to an explanation or a plan about as often as to an order.
_MAY_EXPLAIN = re.compile(
    rf"^{_any('to before after assuming pending or alternatively thinking how_to plan_b')}\b"
    rf"|^{_any('in_(?:an?|future) on_(?:a|another) for_(?:reference|later) note_to_self')}\b"
    rf"|\b{_any('runbook docs options? next_steps? (?:next|last)_time worst_case')}\b"
    rf"|\b{_any('command is was did earlier skipped reverted')} $"
)
# The sentence before the command's may be the first half of it.
_LEADS_UP = _phrases(
    "(?:should|shall|can|do)_(?:we|i)_(?:(?:.*_)?(?:this|that|it)_)?$ (?:if|when|once)_[^,]*$"
)
_ASKS_FOR_LEAVE = _phrases(
    "(?:should|shall|can|do)_(?:we|i) (?:yes_)?or (?:right|ok|okay|agreed?|thoughts)_$"
    " any(?:one)?_(?:objections?|object|thoughts|against)"
)
_SUBJECT_OF = _phrases(
    "(?:is|has)(?!_leak) isnt was wasnt hasnt had does doesnt can(?!_see) could should shouldnt"
    " might may needs means takes seems sounds fails (?:only_)?works command help feature docs"
    " syntax yesterday earlier done_$ too"
)
_NO_MODEL = _phrases(
    "(?:(?:the|this|these|all)_)?(?:alerts?|alerting|pages?|paging|notifications?|canary|silence)_$"
)
_PUT_OFF = _phrases(
    "(?:only_)?(?:when|once) after_(?:that|we|you|i|.*_(?:is|are|has|have)) in_case maybe later"
    r" tomorrow tonight at_\d+ in_\d+_?(?:m|min|mins|minutes|h|hours?) pending_approval or vs"
    " did_(?:not|nothing) didnt wont would wouldnt"
    " will_(?:not|be|take|stop|kill|cause|break|disable)"
    " failed_(?:$|with|again|to) worked was_run took returned returns timed_out gave gives"
    " requires stops disables"
)
_CONDITION = _phrases(
    "(?:but_)?(?:only_)?if(?!_any(?:one|body)_asks) unless"
    " not_(?:needed|necessary|required|yet|now|sure)"
)
_TAKEN_BACK = _phrases(
    "kidding never_mind no_wait scratch_that no_$ or_not_$"
    " (?:do_not|dont)_(?:(?:run|do|use)_(?:(?:it|this|that)_)?)?(?:yet_)?$"
)
_NARRATES = _phrases(
    "did didnt does doesnt will wont would should could couldnt failed is was has"
    " disabled disables disabling enabled disable_(?:token|failed)"
)


def of_command(lead: str, rest: str, *, names_a_model: bool) -> Reading:
    """`lead` is the text before the command, and `rest` the text after it and its models."""
    previous, before = _clauses_before(lead)
    end = _SENTENCE_END.search(rest)
    after, is_question = _clauses(rest[: end.start()] if end else rest), bool(end and end[0] == "?")
    next_sentence = _SENTENCE_END.split(rest[end.end() :].lstrip())[0] if end else ""
    is_asked = is_question and (len(after) == 1 or any(map(_ASKS_FOR_LEAVE.match, after)))
    if any(_BANNED.search(c) or _NOT_NOW.search(c) for c in before) or (is_asked and before[-1]):
        return Reading.TALK
    is_in_doubt = (
        is_asked
        or not _GO_AHEAD.fullmatch(before[-1])
        or any(map(_MAY_EXPLAIN.search, before))
        or (_LEADS_UP.match(previous) and not any(before))
        # A record of what happened goes on past the command.
        or (_TIMED_LINE.match(lead.rpartition("\n")[2]) and _TIMED_LINE.search(rest))
        or (not names_a_model and (_SUBJECT_OF.match(after[0]) or _NO_MODEL.match(after[0])))
        or _PUT_OFF.match(after[0])
        or any(map(_CONDITION.match, after))
        or any(map(_TAKEN_BACK.match, (*after, *_clauses(next_sentence))))
    )
    return Reading.UNCLEAR if is_in_doubt else Reading.ORDER


def of_remark(text: str) -> Reading | None:
    """For what is said to kvwatch without the command: a typo, other words, or an enable."""
    said = _without_politeness(_words(text))
    first, *others = said.split()[:_MAX_FIRST_WORDS] or [""]
    if said != "disabled " and _NARRATES.match(said):  # alone, it may be a phone's correction
        return None
    if first == "enable" or ("disable" in others and _BANNED.search(said.partition("disable")[0])):
        return Reading.TALK
    is_meant = "disable" in others or difflib.get_close_matches(first, ["disable"], cutoff=0.75)
    return Reading.UNCLEAR if is_meant else None


def _words(text: str) -> str:
    """In lower case, each followed by one space."""
    joined = re.sub(r"(?<=\w)['\u2019](?=\w)", "", text.casefold())
    return "".join(f"{word} " for word in re.findall(r"[^\W_]+", joined))


def _without_politeness(clause: str) -> str:
    return re.sub(rf"^(?:{POLITE} )*", "", clause)


def _clauses(sentence: str) -> list[str]:
    found = (_without_politeness(_words(clause)) for clause in _CLAUSE_END.split(sentence))
    return [_IDIOM.sub("", clause).lstrip() for clause in found]


def _clauses_before(lead: str) -> tuple[str, list[str]]:
    """The sentence before the command's, then the clauses up to the command's own."""
    *earlier, line = lead.split("\n")
    # The items of a list all depend on its heading.
    if item := _LIST_ITEM.match(line):
        heading = next((above for above in reversed(earlier) if above.endswith(":")), "")
        earlier, line = [heading], line[item.end() :]
    line = _PASTED.sub("", line)
    is_joined = earlier and _UNFINISHED_LINE.search(earlier[-1].casefold().replace("'", ""))
    text = (" " if is_joined else "\n").join([*earlier[-1:], line])
    *sentences, own = _SENTENCE_END.split(re.sub(r"(?<!\w)@(?=\w)\S+ ", " ", text))
    previous = next(filter(_words, reversed(sentences)), "")
    return ",".join(_clauses(previous)), _clauses(own)
