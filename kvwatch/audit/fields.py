"""Finds the fields that an audit needs among a record's columns or keys, by the words of each name.

`usage.promptTokens`, `usage_prompt_tokens` and `{"usage": {"prompt_tokens": ...}}` are the same
words. Their end says which field it is, and the words before say whose.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kvwatch.core.messages import InputError

# A CSV column's name, or the keys that lead to a value in JSON.
Path = tuple[str, ...]

TOKENS, OUTPUT, TOTAL = "prompt_tokens", "completion_tokens", "total_tokens"
CACHED, CACHE_WRITTEN, REQUESTS = "cached_tokens", "cache_write_tokens", "request_count"
STATUS, ERROR, FINISH_REASON, STREAM = "status", "error", "finish_reason", "stream"
TIME, CLOCK, TENANT, REQUEST_ID, MODEL = "time", "time_of_day", "tenant", "request_id", "model"
ROUTE = "route"
# These only tell what kind of record it is, so they are neither chosen nor reported.
USAGE, MESSAGE = "usage", "message"

# Field -> how its names end, best first, without case or punctuation. None names a prompt or a key.
_NAMES = {
    TOKENS: "prompttokens inputtokens prompttokencount inputtokencount prompttokenscount"
    " inputtokenscount prompttoken inputtoken tokensin intokens tokensprompt tokensinput"
    " tokencountprompt tokencountinput contexttokens requesttokens promptevalcount usageprompt"
    " usageinput usagedetailsinput promptcachemisstokens",
    OUTPUT: "completiontokens outputtokens completiontokencount outputtokencount tokensout"
    " outtokens tokenscompletion tokensoutput tokencountcompletion candidatestokencount"
    " generatedtokens responsetokens tokenssent evalcount usagecompletion usageoutput"
    " usagedetailsoutput",
    TOTAL: "totaltokens totaltokencount tokenstotal usagetotal usagedetailstotal",
    STATUS: "statuscode status responsecode httpcode success outcome result code",
    ERROR: "error errormessage errorcode errortype errtype",
    FINISH_REASON: "finishreason finishreasontype stopreason",
    STREAM: "stream streaming streamed",
    REQUESTS: "requests requestcount requestscount calls callcount invocations doccount count",
    TIME: "responsesenttoclientts timestamp datetime createdat created starttime startedat"
    " requestreceivedts date time ts",
    TENANT: "tenant tenantid tenantname account accountid customer customerid customername"
    " organization organizationid organisation org orgid project projectid team teamid"
    " workspace workspaceid userid user username apikeyid apikeyname",
    REQUEST_ID: "requestid reqid rid responseid id traceid",
    MODEL: "model modelname modelid modelgroup",
    ROUTE: "method path route endpoint uri url request",
    USAGE: "usage usagemetadata",
    MESSAGE: "message msg event log textpayload line body name content",
}
_ENDINGS = {
    name: (field, rank)
    for field, names in _NAMES.items()
    for rank, name in enumerate(names.split())
}
CHOOSABLE = (*(f for f in _NAMES if f not in (USAGE, MESSAGE)), CACHED, CACHE_WRITTEN, CLOCK)
CACHES = (CACHED, CACHE_WRITTEN)
_COUNTS = (TOKENS, OUTPUT, TOTAL, *CACHES)
# These must be the request's own, not those of a cache lookup or of an earlier attempt.
_OWN = (STATUS, ERROR, FINISH_REASON, REQUEST_ID, TIME, CLOCK, REQUESTS)


def _any_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_STILL_THE_REQUEST = _any_of(
    "http https response resp res request req x llm gen ai api model final is has error finish"
    " reason meta info out attributes fields properties event log chat completion client edge"
    " upstream gateway proxy num number of total n successful 0 choices end information"
)
_NOT_A_LENGTH = _any_of(
    "max maximum min limit limits quota budget remaining ratelimit cost costs price pricing usd per"
    " rate ratio percent avg average mean median sum cumulative p50 p90 p95 p99 pool capacity"
)
_PART_OF_A_PROMPT = _any_of("system tool tools text image audio video ephemeral")
_UNCACHED = _any_of("uncached miss non new fresh excl excluding")
# Beside a count of input tokens, these need not say that they count tokens too.
_CACHE_USE = re.compile(r"(input)?cached?(read|write|creation)s?(input)?")
_UNITS = {
    **dict.fromkeys(["k", "thousand", "thousands", "000", "000s", "1000", "1000s", "1k"], 1000),
    **dict.fromkeys(["m", "mn", "mio", "million", "millions", "1m"], 1_000_000),
}
# A client chooses what these hold, so they can name its tenant but cannot speak for the server.
_CLIENTS_OWN = re.compile(
    r"\b(obj|messages|metadata|tools|headers|customparams|extrabody"
    r"|(request|req|input) ?(body|payload)\w*)\b"
)
_PROMPT = re.compile(r"\w*prompt|input|completion|(request|req|input)(body|payload)\w*")
_TEXT = _any_of("content text choices candidates output")
# Beside one of these, a column named "user" holds the prompt.
_CHAT_ROLES = {"assistant", "system"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+")
_REMARK = re.compile(r"(?<=\S)\s*[(\[]|[\s_]in[\s_](?=[tm1k])|[\s_](?=[kKmM]$|[x\xd7]\s?1)")
_LONGEST_NAME = 200


class Name(NamedTuple):
    """What a column's or key's name says."""

    field: str | None
    rank: int
    # The words before the field's own, and whether some of those are in the last key.
    owner: tuple[str, ...]
    is_qualified: bool
    words: frozenset[str]
    unit: int
    is_clients: bool
    # It holds what the client or the model wrote.
    is_text: bool
    # So surely, that it is not searched even where nothing shows that its holder is a request.
    is_prompt: bool

    @property
    def may_be_length(self) -> bool:
        return "tokens" in self.words and not (self.words & _NOT_A_LENGTH or self.is_clients)

    @property
    def is_uncached(self) -> bool:
        return bool(self.words & _UNCACHED) or self.words >= {"no", "cache"}


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def parse_columns(choices: Iterable[str]) -> dict[str, str]:
    """Read `--column FIELD=NAME` options."""
    given = {}
    for choice in choices:
        field, _, name = choice.partition("=")
        if field.strip() not in CHOOSABLE or not plain(name):
            raise InputError(
                f"--column takes FIELD=NAME, where FIELD is one of {', '.join(CHOOSABLE)}"
            )
        given[field.strip()] = name
    return given


def locate(paths: Sequence[Path], given: Mapping[str, str]) -> dict[str, list[int]]:
    """For each field, the places in `paths` that may hold it, best first."""
    names = [read_name(path) for path in paths]
    is_chat = any(plain(path[-1]) in _CHAT_ROLES for path in paths)
    found: dict[str, list[int]] = {}
    for at in sorted(range(len(paths)), key=lambda at: _preference(names[at], paths[at])):
        field, last = names[at].field, plain(paths[at][-1])
        if field and names[at].is_clients and field not in (TENANT, MODEL, STREAM):
            field = USAGE if field == TOKENS else None
        if field and not (is_chat and last == "user"):
            found.setdefault(field, []).append(at)
        if field == TIME and last == "time":
            found.setdefault(CLOCK, []).append(at)
    chosen = {field: _named(paths, name) for field, name in given.items()}
    found |= chosen
    anchors = (found[f][0] for f in (TOKENS, USAGE, MODEL, TENANT, STATUS) if found.get(f))
    owner = next((names[at].owner for at in anchors if not names[at].is_clients), ())
    for field in _OWN:
        if field in found and field not in chosen:
            found[field] = [at for at in found[field] if _is_same_request(names[at].owner, owner)]
    return {field: places for field, places in found.items() if places}


@functools.lru_cache(4096)
def read_name(path: Path) -> Name:
    # A spreadsheet's header may add a remark, as in "Time (UTC)".
    last, *remarks = _REMARK.split(path[-1][:_LONGEST_NAME], maxsplit=1)
    parts = [part for key in (*path[:-1], last) for part in key[:_LONGEST_NAME].split(".")]
    words = [word for part in parts for word in _words(part)]
    remark = _words(re.sub(r"(?<=\d)[,.' ](?=000)|^[x\xd7]|(?<=\W)[x\xd7]", "", "".join(remarks)))
    leaf, every = _words(parts[-1]), frozenset(words + remark)
    field, rank, length = _ending(words, leaf, remark)
    is_qualified = length < len(leaf)
    if (field in _COUNTS and every & _NOT_A_LENGTH) or (field == REQUEST_ID and last == "_id"):
        field = None
    if field in _COUNTS and _PART_OF_A_PROMPT & {*leaf, *remark}:
        field = None
    if field == TENANT and (
        {"prompt", "messages", "resource"} & {*words}
        or (is_qualified and leaf[-1] not in ("id", "name") and leaf[0] != "x")
    ):
        field = None
    unit = next((_UNITS[word] for word in remark if word in _UNITS), 1)
    holders = " ".join(map(plain, parts[:-1]))
    is_text = plain(parts[-1]) in _TEXT or bool(
        _CLIENTS_OWN.search(f"{holders} {plain(parts[-1])}")
    )
    is_clients = bool(_CLIENTS_OWN.search(holders))
    is_prompt = is_clients or bool(_PROMPT.fullmatch(plain(parts[-1])))
    owner = tuple(words[: len(words) - length])
    return Name(
        field, rank, owner, is_qualified, every, unit, is_clients, is_text or is_prompt, is_prompt
    )


def _words(name: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(name)]


def _ending(words: list[str], leaf: list[str], remark: list[str]) -> tuple[str | None, int, int]:
    """The field, the name's rank among the field's names, and how many words name it."""
    own = {*leaf, *remark}
    nearby = {*words[-len(leaf) - 3 :], *remark}
    about_cache = {"cache", "cached"} & (own | {*words[-4:]}) or own & {"hit", "reused"}
    of_tokens = {"tokens", "token", "usage"} & nearby or _CACHE_USE.fullmatch("".join(leaf))
    is_uncached = own & _UNCACHED or "nocache" in "".join(leaf)
    if is_uncached and own >= {"input", "tokens"}:
        return TOKENS, 0, len(leaf)
    if about_cache and of_tokens and not is_uncached:
        is_count = own & {"tokens", "token", "read", "write", "creation", "cached"}
        if is_count and not own & {"incl", "including"}:
            written = nearby & {"creation", "write", "writes", "written"}
            return (CACHE_WRITTEN if written else CACHED), 0, len(leaf)
        if not own & {"incl", "including"}:
            return None, 0, 0
    for length in range(min(5, len(words)), 0, -1):
        if known := _ENDINGS.get("".join(words[-length:])):
            return *known, length
    if leaf and leaf[0] in ("time", "timestamp", "date", "datetime") and "to" not in leaf:
        return TIME, len(_ENDINGS), len(leaf)
    if words[-2:-1] == ["error"]:
        return ERROR, len(_ENDINGS), 2
    return None, 0, 0


def _preference(name: Name, path: Path) -> tuple[bool, int, int]:
    return name.is_qualified, name.rank, len(path)


def _is_same_request(owner: tuple[str, ...], counts_owner: tuple[str, ...]) -> bool:
    return all(word in counts_owner or word in _STILL_THE_REQUEST for word in owner)


def _named(paths: Sequence[Path], name: str) -> list[int]:
    """The shallowest path that ends in `name`: an envelope may put more keys before it."""
    wanted = plain(name)
    matches = [
        at
        for at, path in enumerate(paths)
        if any(plain("".join(path[start:])) == wanted for start in range(len(path)))
    ]
    return sorted(matches, key=lambda at: len(paths[at]))[:1]
