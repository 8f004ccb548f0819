"""Collects what an audit finds. The responses wait on disk, so memory does not grow with them."""

import collections
import dataclasses
import datetime
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kvwatch.audit import fields, values
from kvwatch.audit.values import DateOrder, Outcome
from kvwatch.core.text import printable

MAX_TENANTS = 10_000
MAX_EXAMPLES = 10
OTHER_TENANTS = "(other tenants)"
_LONGEST_NAME = 200
_IN_MEMORY_CHARS = 1 << 20


@dataclass(frozen=True)
class Response:
    time: str | None
    tenant: str | None
    request_id: str | None
    model: str | None
    prompt_tokens: int
    # "succeeded", or "unknown" where the log does not say.
    outcome: str
    file: str
    line: int


@dataclass(frozen=True)
class Problem:
    file: str
    line: int
    why: str


class Exposure:
    def __init__(self, limit: int, date_order: DateOrder | None = None) -> None:
        self.limit = limit
        self.records = 0
        self.count = 0
        self.failed = 0
        self.at_limit = 0
        self.unknown_outcome = 0
        self.unknown_time = 0
        self.zoneless_time = False
        self.unreadable = 0
        self.problems: list[Problem] = []
        self.tenants: collections.Counter[str | None] = collections.Counter()
        self.first: datetime.datetime | None = None
        self.last: datetime.datetime | None = None
        self._date_order = date_order
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY_CHARS, "w+")  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def responses(self) -> Iterator[Response]:
        self._spool.seek(0)
        return (Response(*json.loads(line)) for line in self._spool)

    def cannot_read(self, file: str, line: int, why: str, lines: int = 1) -> None:
        self.unreadable += lines
        if len(self.problems) < MAX_EXAMPLES:
            self.problems.append(Problem(file, line, why))

    def add(self, record: Mapping[str, Any], file: str, line: int) -> None:
        """`record` holds the values of `fields`."""
        outcome = values.outcome(
            *(record.get(name) for name in (fields.STATUS, fields.ERROR, fields.FINISH_REASON))
        )
        failed = outcome is Outcome.FAILED
        try:
            tokens = values.count(record.get(fields.TOKENS))
        except ValueError as error:
            if failed:  # an error has no usage
                self.records += 1
            else:
                self.cannot_read(file, line, str(error))
            return
        self.records += 1
        if tokens <= self.limit:
            self.at_limit += tokens == self.limit and not failed
        elif failed:
            self.failed += 1
        else:
            names = (_name(record.get(f)) for f in (fields.TENANT, fields.REQUEST_ID, fields.MODEL))
            tenant, request_id, model = names
            time = self._time(record)
            self._keep(Response(time, tenant, request_id, model, tokens, outcome.value, file, line))

    def _keep(self, response: Response) -> None:
        self.count += 1
        self.unknown_outcome += response.outcome == Outcome.UNKNOWN.value
        room = response.tenant in self.tenants or len(self.tenants) < MAX_TENANTS
        self.tenants[response.tenant if room else OTHER_TENANTS] += 1
        row = [getattr(response, field.name) for field in dataclasses.fields(Response)]
        self._spool.write(json.dumps(row) + "\n")

    def _time(self, record: Mapping[str, Any]) -> str | None:
        written, clock = (values.text(record.get(name)) for name in (fields.TIME, fields.CLOCK))
        if ":" in clock and ":" not in written and not written.isdigit():
            written = f"{written} {clock}"
        at = values.moment(written, self._date_order)
        if at is None:
            self.unknown_time += 1
            return _name(written)
        self.zoneless_time |= at.tzinfo is None
        self.first = min(at, self.first or at, key=_clock_reading)
        self.last = max(at, self.last or at, key=_clock_reading)
        return at.isoformat()


def _clock_reading(at: datetime.datetime) -> datetime.datetime:
    return at.replace(tzinfo=None)


def _name(value: Any) -> str | None:
    """What is long or has several lines is no name, and may be a prompt in the wrong column."""
    name = "" if isinstance(value, dict | list) else values.text(value)
    if len(name) > _LONGEST_NAME or "\n" in name:
        return "(withheld: not a name)"
    return printable(name) or None
