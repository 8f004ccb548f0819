"""Collects what an audit finds. The responses wait on disk, so memory does not grow with them."""

import collections
import datetime
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from kvwatch.audit import fields
from kvwatch.audit.loose_ends import OpenRequests, Pages, Place
from kvwatch.audit.records import Record
from kvwatch.audit.scope import Scope
from kvwatch.audit.shapes import Shape
from kvwatch.audit.values import Outcome
from kvwatch.core import probe_tokens
from kvwatch.core.messages import printable

MAX_TENANTS = 10_000
MAX_EXAMPLES = 10
OTHER_TENANTS = "(other tenants)"
_LONGEST_NAME = 200
_IN_MEMORY_CHARS = 1 << 20
_MAX_MODELS = 100
_MAX_FIELD_NAMES = 5
_MAX_LISTED_PROBES = 1000


@dataclass(frozen=True)
class Response:
    time: str | None
    tenant: str | None
    request_id: str | None
    model: str | None
    prompt_tokens: int
    # Any `Outcome` but "failed".
    outcome: str
    file: str
    line: int
    item: str


@dataclass(frozen=True)
class Problem:
    file: str
    line: int
    item: str
    why: str


class Exposure:
    def __init__(self, limit: int, scope: Scope | None = None, key: bytes | None = None) -> None:
        """`key` is the canary's, which signs the ids of its probes."""
        self.limit = limit
        self.scope = scope or Scope()
        # Requests in scope that could be judged, and those outside it.
        self.records = 0
        self.left_out = 0
        self.count = 0
        self.failed = 0
        self.at_limit = 0
        self.interrupted = 0
        self.unknown_outcome = 0
        self.unknown_time = 0
        self.zoneless_time = False
        self.probe_count = 0
        self.probes: list[Response] = []
        # The reasons to say "cannot tell". `unreadable` includes `unknown_length`.
        self.unreadable = 0
        self.unknown_length = 0
        self.unproven_probes = 0
        self.problems: list[Problem] = []
        self.remarks: list[str] = []
        self.tenants: collections.Counter[str | None] = collections.Counter()
        self.models: collections.Counter[str | None] = collections.Counter()
        self.other_models: set[str] = set()
        self.served_models = set(self.scope.models)
        self.fields: dict[str, list[str]] = {}
        self.first: datetime.datetime | None = None
        self.last: datetime.datetime | None = None
        self.open_requests = OpenRequests()
        self.pages = Pages()
        self._key = key
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY_CHARS, "w+")  # noqa: SIM115

    @property
    def seen(self) -> int:
        return self.records + self.left_out + self.unknown_length

    @property
    def is_whole(self) -> bool:
        return not (self.unreadable or self.unproven_probes)

    def close(self) -> None:
        self._spool.close()

    def responses(self) -> Iterator[Response]:
        self._spool.seek(0)
        return (Response(*json.loads(line)) for line in self._spool)

    def finish(self) -> None:
        """After the last file, what is still open stays unknown."""
        for place, why, count in self.open_requests.left():
            self.cannot_measure(place, why, count)
        for place, why in self.pages.missing():
            self.cannot_read(place, why)

    def cannot_read(self, place: Place, why: str, count: int = 1) -> None:
        self.unreadable += count
        self._explain(place, why)

    def cannot_measure(self, place: Place, why: str, count: int = 1) -> None:
        self.unknown_length += count
        self.cannot_read(place, why, count)

    def note_fields(self, shape: Shape) -> None:
        shape.is_reported = True
        for field in fields.CHOOSABLE:
            if field in shape.places and field not in (fields.TIME, fields.CLOCK, fields.ROUTE):
                self._note_field(field, ".".join(shape.paths[shape.places[field][0]]))

    def note_served_model(self, name: str) -> None:
        if len(self.served_models) < _MAX_MODELS:
            self.served_models.add(name)

    def is_in_scope(self, record: Record) -> bool:
        scope = self.scope
        if scope.models and not scope.has_model(models := record.labels(fields.MODEL)):
            if len(self.other_models) < _MAX_MODELS:
                self.other_models.add(_name(models) or "")
            return False
        return not scope.has_window or scope.has_time(record.time(scope.date_order)[0])

    def add_short(self, record: Record) -> None:
        """One whose prompt is plainly under the limit."""
        if self.is_in_scope(record):
            self.records += 1
        else:
            self.left_out += 1

    def add(self, record: Record, place: Place) -> None:
        length, failed = record.length, record.outcome is Outcome.FAILED
        if not record.shape.is_reported and fields.TOKENS in record.shape.places:
            self.note_fields(record.shape)
            self._time(record)
        if not self.is_in_scope(record):
            self.left_out += 1
        elif failed:
            self.records += 1
            self.failed += not isinstance(length, str) and length.least > self.limit
        elif isinstance(length, str):
            self.cannot_measure(place, length)
        elif length.most <= self.limit:
            self.records += 1
            self.at_limit += length.least == self.limit
        elif length.least <= self.limit:
            self.cannot_measure(place, length.doubt)
        else:
            self.records += 1
            self._keep(record, length.value, place)

    def _keep(self, record: Record, tokens: int, place: Place) -> None:
        at, written = self._time(record)
        labels = (fields.TENANT, fields.REQUEST_ID, fields.MODEL)
        tenant, request_id, model = (_name(record.labels(field)) for field in labels)
        time = at.isoformat() if at else _name([written])
        row = (time, tenant, request_id, model, tokens, record.outcome.value, *place)
        if request_id and request_id.startswith(probe_tokens.PREFIX):
            self._keep_probe(Response(*row), record, place)
            return
        self.count += 1
        self.interrupted += record.outcome is Outcome.INTERRUPTED
        self.unknown_outcome += record.outcome is Outcome.UNKNOWN
        self.unknown_time += at is None
        if at:
            self.zoneless_time |= at.tzinfo is None
            self.first = min(at, self.first or at, key=_clock_reading)
            self.last = max(at, self.last or at, key=_clock_reading)
        _tally(self.tenants, tenant, MAX_TENANTS, OTHER_TENANTS)
        _tally(self.models, model, _MAX_MODELS, "(other models)")
        self._spool.write(json.dumps(row) + "\n")

    def _keep_probe(self, probe: Response, record: Record, place: Place) -> None:
        """A client can choose its request's id, so only the signature clears a probe."""
        self.probe_count += 1
        if len(self.probes) < _MAX_LISTED_PROBES:
            self.probes.append(probe)
        models = {*record.labels(fields.MODEL), *self.served_models}
        if not any(probe_tokens.read(probe.request_id or "", self._key, m, now=0) for m in models):
            self.unproven_probes += 1
            self._explain(
                place,
                "its id is like a probe's, but its signature could not be confirmed; give the"
                " canary's --key-file, and the served name with --model",
            )

    def _time(self, record: Record) -> tuple[datetime.datetime | None, str]:
        at, source = record.time(self.scope.date_order)
        if at:
            self._note_field(fields.TIME, source)
        return at, source

    def _note_field(self, field: str, name: str) -> None:
        names = self.fields.setdefault(field, [])
        if len(names) < _MAX_FIELD_NAMES and printable(name) not in names:
            names.append(printable(name))

    def _explain(self, place: Place, why: str) -> None:
        if len(self.problems) < MAX_EXAMPLES:
            self.problems.append(Problem(*place, printable(why, 400)))


def _tally(counts: collections.Counter[str | None], name: str | None, most: int, rest: str) -> None:
    counts[name if name in counts or len(counts) < most else rest] += 1


def _clock_reading(at: datetime.datetime) -> datetime.datetime:
    return at.replace(tzinfo=None)


def _name(candidates: list[str]) -> str | None:
    """What is long or has several lines is no name, and may be a prompt in the wrong column."""
    name = candidates[0] if candidates else ""
    if len(name) > _LONGEST_NAME or "\n" in name:
        return "(withheld: not a name)"
    return printable(name) or None
