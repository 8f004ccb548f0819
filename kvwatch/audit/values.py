"""Reads counts, statuses and times as programs and spreadsheets write them. It never guesses."""

import contextlib
import datetime
import re
from collections.abc import Iterable
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

import dateutil.parser

_UTC = datetime.timezone.utc
_GROUPED = re.compile(r"\d{1,3}([,.' _\xa0\u202f\u2009\u2019])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]0+)?")
_WHOLE = re.compile(r"(\d+)(?:[.,]0+)?")
_ROUNDED = re.compile(r"(\d+(?:[.,](\d+))?) ?(?:([kKM])|[eE]\+?(\d\d?))?")
_SUFFIXES = {"k": 1000, "K": 1000, "M": 1_000_000}
_EXPORT_AGAIN = "export the counts as plain whole numbers"
_NOTHING = {"", "-", "null", "none", "nil", "n/a", "na", "nan", "#n/a", "\\n", "<nil>"}
_SUCCEEDED = {
    *("ok", "success", "successful", "succeeded", "completed", "complete", "finished", "done"),
    *("true", "yes", "2xx", "stop", "length", "tool_calls", "end_turn", "max_tokens", "incomplete"),
}
_FAILED = {
    *("error", "failed", "failure", "fail", "false", "no", "4xx", "5xx", "abort"),
    *("timeout", "rejected", "refused", "rate_limited", "throttled", "denied"),
}
# The client left, perhaps in mid-answer. Proxies log that as 499 or 0.
_LEFT = re.compile(r"499|0$|.{0,20}(cancel|disconnect|closed|interrupt|aborted)")
_HTTP_CODE = re.compile(r"(?:http )?([1-5])\d\d(?!\d)")
_NO_ERROR = re.compile(r"|0|2\d\d|false|no|ok|success|no[_ ]?error")
_EXCEL_EPOCH = datetime.datetime(1899, 12, 30)
# The years 2000 to 2100.
_EXCEL_DAYS = (36_526, 73_051)
_UNIX_SECONDS = (946_684_800, 4_102_444_800)
_NUMBER = re.compile(r"\d+([.,]\d+)?([eE]\+?\d\d?)?")
_COMPACT_DATE = re.compile(r"\d{8}|\d{14}")
# What Apache and Kibana put between the date and the time.
_BEFORE_CLOCK = re.compile(r"(?<=/\d{4}):| @ ")
_TWO_DEFAULTS = (datetime.datetime(2001, 1, 1), datetime.datetime(2002, 2, 2))


class Outcome(str, Enum):
    SUCCEEDED = "succeeded"
    # It failed, or the client left, after tokens were sent.
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    UNKNOWN = "unknown"


class DateOrder(str, Enum):
    DAY_FIRST = "dmy"
    MONTH_FIRST = "mdy"


class Count(NamedTuple):
    """A number of tokens. Where it is not exact, `doubt` says why, and the truth is in between."""

    value: int
    least: int
    most: int
    doubt: str = ""


def text(value: Any) -> str:
    """The value without padding or a spreadsheet's guards. Empty where it stands for nothing."""
    if isinstance(value, dict | list):
        return "{...}" if value else ""
    plain = "" if value is None else str(value).strip()
    if plain.startswith('="') and plain.endswith('"'):
        plain = plain[2:-1]
    return "" if plain.casefold() in _NOTHING else plain


def count(value: Any, unit: int = 1) -> Count:
    """Raises ValueError, whose message quotes only a number: anything else could be a prompt."""
    plain = text(value).lstrip("'+").removesuffix(" tokens")
    if not plain:
        raise ValueError("it has no prompt token count")
    if len(plain) > 30:
        plain = ""
    if unit == 1 and re.fullmatch(r"\d{1,3}\.000", plain):
        low = int(plain[:-4])
        doubt = f"its token count {plain} is ambiguous, as the dot may mark thousands or decimals"
        return Count(low * 1000, low, low * 1000, f"{doubt}; {_EXPORT_AGAIN}")
    if unit == 1 and isinstance(value, str) and (grouped := _GROUPED.fullmatch(plain)):
        plain = re.split(r"[.,]", plain.replace(grouped[1], ""))[0]
    if unit == 1 and (whole := _WHOLE.fullmatch(plain)):
        exact = int(whole[1])
        return Count(exact, exact, exact)
    if not (number := _ROUNDED.fullmatch(plain)):
        raise ValueError("its prompt token count is not a whole number")
    digits, decimals, suffix, exponent = number.groups("")
    scale = unit * _SUFFIXES.get(suffix, 1) * 10 ** int(exponent or 0)
    if scale == 1 or (len(decimals) == 3 and not (suffix or exponent)):
        raise ValueError(
            f"its token count {plain} is ambiguous, as it may have thousands or decimals;"
            f" {_EXPORT_AGAIN}"
        )
    middle = int(Decimal(digits.replace(",", ".")) * scale)
    slack = max(scale // 10 ** len(decimals) - 1, 0)
    doubt = f"its token count is rounded too near the limit; {_EXPORT_AGAIN}"
    return Count(middle, max(middle - slack, 0), middle + slack, doubt)


def is_http_code(value: Any) -> bool:
    return bool(_HTTP_CODE.match(_status(value)))


def _status(value: Any) -> str:
    said = text(value).lstrip("'").casefold()[:100]
    if re.fullmatch(r"\d[.,]\d+e\+0?2", said):
        return str(round(float(said.replace(",", "."))))
    # A proxy lists each attempt's status, and the last is the client's.
    return said[-3:] if re.fullmatch(r"(\d{3} ?[,:] )+\d{3}", said) else said


def verdict(status: Any) -> Outcome | None:
    """What one status or finish reason says. None where it is no word for an outcome."""
    said = _status(status)
    if _LEFT.match(said):
        return Outcome.UNKNOWN
    if code := _HTTP_CODE.match(said):
        return Outcome.SUCCEEDED if code[1] in "12" else Outcome.FAILED
    return Outcome.FAILED if said in _FAILED else Outcome.SUCCEEDED if said in _SUCCEEDED else None


def outcome(
    statuses: Iterable[Any],
    errors: Iterable[Any] = (),
    finish_reason: Any = None,
    sent: int | None = None,
    is_streamed: bool | None = None,
) -> Outcome:
    """FAILED only where no token reached the client. `sent` counts the answer's tokens."""
    statuses, errors = list(statuses), list(errors)
    said = {verdict(status) for status in statuses} - {None}
    if text(finish_reason):
        said.add(verdict(finish_reason) or Outcome.SUCCEEDED)
    if not all(_NO_ERROR.fullmatch(text(error).casefold()) for error in errors):
        said.add(Outcome.FAILED)
    if said <= {Outcome.SUCCEEDED}:
        return Outcome.SUCCEEDED if said else Outcome.UNKNOWN
    # Without a stream, an HTTP error takes the whole answer's place.
    if is_streamed is False and said == {Outcome.FAILED} and any(map(is_http_code, statuses)):
        return Outcome.FAILED
    if sent:
        return Outcome.INTERRUPTED
    # A stream can fail after its first tokens, unless it was refused.
    if is_streamed and sent is None and not any(map(is_http_code, statuses)):
        is_refused = any(is_http_code(error) and "4" in _status(error)[:1] for error in errors)
        return Outcome.FAILED if is_refused else Outcome.UNKNOWN
    return Outcome.FAILED if sent == 0 or said == {Outcome.FAILED} else Outcome.UNKNOWN


def flag(value: Any) -> bool | None:
    return {"true": True, "yes": True, "false": False, "no": False}.get(text(value).casefold())


def moment(
    value: Any, order: DateOrder | None, *, as_days: bool = True
) -> datetime.datetime | None:
    """None if it is no whole date, or could be either of two. Without a zone it stays naive.

    `as_days` allows a spreadsheet's count of days, which a duration can look like.
    """
    plain = text(value).strip("'[]")
    if not plain or len(plain) > 64:
        return None
    if _NUMBER.fullmatch(plain) and not _COMPACT_DATE.fullmatch(plain):
        return _from_number(float(plain.replace(",", ".")), as_days)
    with contextlib.suppress(ValueError):
        return _in_utc(datetime.datetime.fromisoformat(plain.replace("Z", "+00:00")))
    year_first = re.match(r"\d{4}", plain)
    orders = [order] if order else list(DateOrder)
    # Dates with dots are day first wherever they are written.
    if not order and re.match(r"\d\d?\.\d\d?\.\d{4}", plain):
        orders = [DateOrder.DAY_FIRST]
    try:
        readings = {
            dateutil.parser.parse(
                _BEFORE_CLOCK.sub(" ", plain),
                default=default,
                dayfirst=not year_first and option is DateOrder.DAY_FIRST,
                tzinfos=_zone,
            )
            for option in orders
            for default in _TWO_DEFAULTS  # a part that is missing then shows as a difference
        }
        return _in_utc(readings.pop()) if len(readings) == 1 else None
    except (ValueError, ArithmeticError):
        return None


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:  # such as CST, which names several zones
        raise ValueError("unknown time zone")
    return offset


def _in_utc(at: datetime.datetime) -> datetime.datetime | None:
    if not 1971 <= at.year <= 2200:
        return None
    return at.astimezone(_UTC) if at.tzinfo else at


def _from_number(number: float, as_days: bool) -> datetime.datetime | None:
    if as_days and _EXCEL_DAYS[0] <= number < _EXCEL_DAYS[1]:
        return _EXCEL_EPOCH + datetime.timedelta(seconds=round(number * 86_400))
    for per_second in (1, 1e3, 1e6, 1e9):
        if _UNIX_SECONDS[0] <= number / per_second < _UNIX_SECONDS[1]:
            return datetime.datetime.fromtimestamp(number / per_second, _UTC)
    return None
