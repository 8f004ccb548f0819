"""Finds the fields that an audit needs among a record's columns, by name."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvwatch.core.errors import InputError

# A CSV column's name, or the keys that lead to a value in JSON.
Path = tuple[str, ...]

TOKENS, STATUS, ERROR = "prompt_tokens", "status", "error"
TIME, CLOCK, TENANT, REQUEST_ID, MODEL = "time", "time_of_day", "tenant", "request_id", "model"
FINISH_REASON = "finish_reason"
# Field -> its usual names, best first, without case or punctuation. None names a prompt or a key.
_NAMES = {
    field: names.split()
    for field, names in {
        TOKENS: "prompttokens inputtokens prompttokencount inputtokencount numprompttokens"
        " numinputtokens nprompttokens tokensin tokensprompt tokensinput totalprompttokens"
        " totalinputtokens",
        STATUS: "statuscode httpstatus httpstatuscode responsestatus responsecode status success"
        " outcome result",
        ERROR: "error errormessage errorcode errortype",
        FINISH_REASON: "finishreason finishreasontype stopreason",
        TIME: "timestamp datetime createdat created starttime requesttime startedat"
        " requestreceivedts date time ts",
        CLOCK: "time",
        TENANT: "tenant tenantid tenantname xtenantid xtenant account accountid customer customerid"
        " organization organizationid organisation org orgid project projectid team teamid"
        " workspace workspaceid userid user username apikeyid apikeyname",
        REQUEST_ID: "requestid xrequestid reqid rid responseid id",
        MODEL: "model modelname modelid",
    }.items()
}
# A client chooses what these hold, so they can name its tenant but cannot speak for the server.
_CLIENTS_OWN = {"obj", "messages", "metadata", "tools", "headers", "customparams", "extrabody"}
_MAX_DEPTH = 6
# Beside one of these, a column named "user" holds the prompt.
_CHAT_ROLES = {"assistant", "system"}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def parse_columns(choices: Iterable[str]) -> dict[str, str]:
    """Read `--column FIELD=NAME` options."""
    given = {}
    for choice in choices:
        field, _, name = choice.partition("=")
        if field.strip() not in _NAMES or not _plain(name):
            raise InputError(
                f"--column takes FIELD=NAME, where FIELD is one of {', '.join(_NAMES)}"
            )
        given[field.strip()] = name
    return given


def flatten(document: Any, prefix: Path = ()) -> dict[Path, Any]:
    """Of a list only the first item is kept, as of a response's `choices`."""
    if isinstance(document, list) and document and isinstance(document[0], dict):
        document = document[0]
    if not (isinstance(document, dict) and document and len(prefix) < _MAX_DEPTH):
        return {prefix: document}
    flat: dict[Path, Any] = {}
    for key, value in document.items():
        flat |= flatten(value, (*prefix, key))
    return flat


class Fields:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = given
        # Records of one log have few shapes.
        self.locate = functools.lru_cache(256)(self._locate)

    def _locate(self, paths: tuple[Path, ...]) -> dict[str, list[int]]:
        """For each field, the places in `paths` that may hold it, best first."""
        split = [_parts(path) for path in paths]
        chat = any(parts[-1] in _CHAT_ROLES for parts in split)
        found = {}
        for field, usual in _NAMES.items():
            if field in self.given:
                places = _named(paths, self.given[field])
            else:
                names = [name for name in usual if not (chat and name == "user")]
                scores = ((_score(parts, field, names), at) for at, parts in enumerate(split))
                places = [at for _, at in sorted(item for item in scores if item[0])]
            if places:
                found[field] = places
        return found

    def pick(self, paths: tuple[Path, ...], values: Sequence[Any]) -> dict[str, Any]:
        """Each field's best value that is not empty."""
        picked = {}
        for field, places in self.locate(paths).items():
            filled = (
                values[at] for at in places if at < len(values) and values[at] not in (None, "")
            )
            picked[field] = next(filled, None)
        return picked


def _parts(path: Path) -> list[str]:
    # A spreadsheet's header may add a remark, as in "Time (UTC)".
    names = (re.sub(r"(?<=\S)\s*[(\[].*", "", name, flags=re.DOTALL) for name in path)
    return [_plain(part) for name in names for part in name.split(".") if _plain(part)] or [""]


def _named(paths: Sequence[Path], name: str) -> list[int]:
    wanted = _plain(name)
    whole = [at for at, path in enumerate(paths) if _plain("".join(path)) == wanted]
    last = [at for at, path in enumerate(paths) if path and _plain(path[-1]) == wanted]
    return whole or sorted(last, key=lambda at: len(paths[at]))[:1]


def _score(parts: list[str], field: str, names: list[str]) -> tuple[int, int] | None:
    if field not in (TENANT, MODEL) and _CLIENTS_OWN & {*parts[:-1]}:
        return None
    if field == ERROR and len(parts) > 1 and parts[-2] == ERROR:
        return len(names), len(parts)
    # "user.id" is a tenant, and no request's id.
    pair = "".join(parts[-2:])
    if pair not in names and any(pair in others for others in _NAMES.values()):
        return None
    for candidate in (pair, parts[-1]):
        if candidate in names:
            return names.index(candidate), len(parts)
    return None
