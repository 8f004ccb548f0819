"""One record of a log, and what its fields say together."""

import datetime
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from kvwatch.audit import fields, values
from kvwatch.audit.shapes import Shape
from kvwatch.audit.values import Count, DateOrder, Outcome

_NO_FIELDS = Shape([], [], {})
_PREFIX_TIME = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?|^\d{10,19}\b"
)
# Names that services give to the cached part when their input count leaves it out.
_COUNTED_APART = {"read", "creation", "write"}
_LIFETIME = re.compile(r"\d+[mh]")
_NO_INFERENCE = re.compile(
    r"(GET|HEAD|OPTIONS|DELETE|PATCH)\b|(POST )?\S*/(health\w*|metrics|ready\w*|live\w*|ping|models"
    r"|log(in|out)|o?auth|token|(de)?tokenize|count_tokens|files|keys)/?([? ].*)?$"
)


class Record:
    def __init__(self, shape: Shape, row: Sequence[Any], outer: "Record | str" = "") -> None:
        """`outer` is the record that holds this one, or the text before it in its line."""
        self.shape, self.row, self.outer = shape, row, outer

    @classmethod
    def of_text(cls, outer: "Record | str") -> "Record":
        """A line with no fields of its own, whose time and labels are those around it."""
        return cls(_NO_FIELDS, (), outer)

    def filled(self, field: str) -> list[int]:
        places = self.shape.places.get(field, ())
        return [at for at in places if values.text(self.row[at])]

    def all(self, field: str) -> list[Any]:
        return [self.row[at] for at in self.filled(field)]

    def first(self, field: str) -> Any:
        return next(iter(self.all(field)), None)

    def labels(self, field: str) -> list[str]:
        """Its tenant, model or id, else that of what holds it."""
        found = self.all(field) or list(self._quoted_labels(field))
        if not found and isinstance(self.outer, Record):
            return self.outer.labels(field)
        return [values.text(value) for value in found]

    def time(self, order: DateOrder | None) -> tuple[datetime.datetime | None, str]:
        """The moment and the name of its field, or None and the time as it was written."""
        clock, unclear = values.text(self.first(fields.CLOCK)), ""
        for at in self.filled(fields.TIME):
            written = values.text(self.row[at])
            if ":" in clock and ":" not in written and not written.isdigit():
                written = f"{written} {clock}"
            as_days = not self.shape.names[at].is_qualified
            if moment := values.moment(written, order, as_days=as_days):
                return moment, ".".join(self.shape.paths[at])
            unclear = unclear or (written if as_days else "")
        if unclear:
            return None, unclear
        if isinstance(self.outer, Record):
            return self.outer.time(order)
        times = (values.moment(time, order) for time in _PREFIX_TIME.findall(self.outer[:300]))
        moment = max(filter(None, times), key=lambda at: bool(at.tzinfo), default=None)
        return moment, "the line's prefix" if moment else ""

    @functools.cached_property
    def outcome(self) -> Outcome:
        sent = self._number(fields.OUTPUT)
        # Where both counts are zero, nothing was counted.
        if not sent and not self._number(fields.TOKENS):
            sent = None
        return values.outcome(
            self.all(fields.STATUS),
            self.all(fields.ERROR),
            self.finish_reason,
            sent,
            values.flag(self.first(fields.STREAM)),
        )

    @property
    def finish_reason(self) -> Any:
        for at in self.shape.lists:
            if self.shape.paths[at][-1] in ("choices", "candidates"):
                choice = next(iter(self.row[at]), None)
                if isinstance(choice, dict):
                    return choice.get("finish_reason") or choice.get("finishReason")
        return self.first(fields.FINISH_REASON)

    @property
    def is_other_route(self) -> bool:
        """A health check or the like, which has no prompt."""
        return any(_NO_INFERENCE.match(str(route)[:300]) for route in self.all(fields.ROUTE))

    @functools.cached_property
    def length(self) -> Count | str:
        """The whole prompt's length, or why it is not known."""
        try:
            return self._length()
        except ValueError as error:
            return str(error)

    def _length(self) -> Count:
        places = self.filled(fields.TOKENS)
        if not places:
            raise ValueError(self._why_uncounted())
        self._refuse_a_sum()
        counts = [(at, self._count(at)) for at in places]
        at, count = next((pair for pair in counts if pair[1].most), counts[0])
        count = self._with_cached(count, self.shape.names[at])
        if not count.most:
            raise ValueError("its prompt token count is 0, which no answered request has")
        other, largest = max(counts, key=lambda pair: pair[1].most)
        if largest.most > count.most:
            doubt = f"{self._name(at)} and {self._name(other)} differ; choose with --column"
            count = count._replace(most=largest.most, doubt=f"{doubt} prompt_tokens=NAME")
        total, sent = self._number(fields.TOTAL), self._number(fields.OUTPUT)
        if total and sent is not None and total - sent > count.most:
            doubt = "its total has tokens that are neither its prompt's nor its answer's"
            advice = "if the prompt's count is whole, name it with --column prompt_tokens=NAME"
            if fields.TOKENS not in self.shape.given:
                count = count._replace(most=total - sent, doubt=f"{doubt}; {advice}")
        return count

    def _why_uncounted(self) -> str:
        for at in self.shape.places.get(fields.USAGE, ()):
            if self.shape.names[at].field == fields.TOKENS:
                return (
                    "its only token count is where a client can write one; to trust that, give"
                    f" --column prompt_tokens={self._name(at)}"
                )
        return "it has no prompt token count"

    def _refuse_a_sum(self) -> None:
        advice = "give a log of single requests"
        if self.shape.is_total:
            raise ValueError(f"its token count is a total; {advice}")
        for at in self.filled(fields.REQUESTS):
            is_vague = fields.plain(self.shape.paths[at][-1]) == "count"
            if not (is_vague and self.shape.id_at is not None) and (self._whole(at) or 0) > 1:
                raise ValueError(f"it sums several requests, as {self._name(at)} says; {advice}")

    def _with_cached(self, count: Count, name: fields.Name) -> Count:
        """Some services count cached tokens within the prompt's, and some beside them."""
        places = [at for field in fields.CACHES for at in self._cache_places(field)]
        parts = [self._count(at) for at in places]
        cached = sum(part.value for part in parts)
        if not cached:
            return count
        words = frozenset().union(*(self.shape.names[at].words for at in places))
        total, sent = self._number(fields.TOTAL), self._number(fields.OUTPUT)
        by_total = None if total is None or sent is None else total - sent
        is_input = "prompt" not in name.words
        # OpenTelemetry asks for the whole count, and some of its libraries copy a service's.
        is_sure = "gen" not in name.words and "total" not in name.words
        is_detail = "details" in words - name.words
        is_named_apart = bool(words & _COUNTED_APART) and not is_detail
        both = Count(
            count.value + cached,
            count.least + sum(part.least for part in parts),
            count.most + sum(part.most for part in parts),
            next((part.doubt for part in (count, *parts) if part.doubt), ""),
        )
        if (
            cached > count.most
            or by_total == both.value
            or name.is_uncached
            or any(field in self.shape.given for field in fields.CACHES)
            or (is_input and is_named_apart and by_total != count.value and is_sure)
        ):
            return both
        if (
            fields.TOKENS in self.shape.given
            or is_detail
            or name.words & {"total", "incl", "including"}
            or (by_total == count.value and not (is_input and is_named_apart))
            or not (is_input or is_named_apart)
        ):
            return count
        doubt = (
            f"its token count may or may not include {self._name(places[0])}; name that with"
            " --column cached_tokens=NAME to add it, or the whole count with prompt_tokens=NAME"
        )
        return count._replace(most=both.most, doubt=doubt)

    def _cache_places(self, field: str) -> list[int]:
        """A record may repeat a count, or split it by how long the cache keeps the tokens."""
        by_lifetime: dict[frozenset[str], list[int]] = {}
        for at in self.filled(field):
            if values.flag(self.row[at]) is None:
                lifetime = frozenset(filter(_LIFETIME.fullmatch, self.shape.names[at].words))
                by_lifetime.setdefault(lifetime, []).append(at)
        largest = {k: max(v, key=lambda at: self._count(at).value) for k, v in by_lifetime.items()}
        whole = [largest.pop(frozenset())] if frozenset() in largest else []
        choices = (whole, list(largest.values()))
        return max(choices, key=lambda places: sum(self._count(at).value for at in places))

    def _count(self, at: int) -> Count:
        return values.count(self.row[at], self.shape.names[at].unit)

    def _whole(self, at: int) -> int | None:
        try:
            return self._count(at).value
        except ValueError:
            return None

    def _number(self, field: str) -> int | None:
        return next((self._whole(at) for at in self.filled(field)), None)

    def _name(self, at: int) -> str:
        return ".".join(self.shape.paths[at])

    def _quoted_labels(self, field: str) -> Iterator[Any]:
        """Gateways keep a caller's labels as JSON in a string."""
        for at in self.shape.strings if field == fields.TENANT else ():
            if self.shape.names[at].words & {"metadata", "labels", "tags"}:
                try:
                    labels = dict(json.loads(self.row[at]))
                except (ValueError, TypeError, RecursionError):
                    continue
                paths = [(self.shape.paths[at][-1], str(key)) for key in labels]
                row = list(labels.values())
                yield from Record(Shape(paths, [*map(type, row)], self.shape.given), row).all(field)
