"""Narrows an audit by model and by time. A request that does not say is never left out."""

import datetime
import fnmatch
import functools
from collections.abc import Sequence

from kvwatch.audit import values
from kvwatch.audit.values import DateOrder
from kvwatch.core.messages import InputError

_DAY = datetime.timedelta(days=1)
_FARTHEST_ZONE = datetime.timedelta(hours=14)
_NO_TIME = datetime.timedelta()


class Scope:
    def __init__(
        self,
        models: Sequence[str] = (),
        since: str | None = None,
        until: str | None = None,
        date_order: DateOrder | None = None,
    ) -> None:
        self.models, self.date_order = models, date_order
        self.since, self.until = self._bound("--since", since), self._bound("--until", until)
        if self.until and until and ":" not in until and self.until.time() == datetime.time():
            self.until += _DAY - datetime.timedelta(microseconds=1)
        if self.since and self.until and _naive(self.since) > _naive(self.until):
            raise InputError("--since is later than --until")
        self.has_window = bool(self.since or self.until)
        self.is_narrowed = bool(models) or self.has_window
        self._matches = functools.lru_cache(1024)(self._is_chosen)

    def has_model(self, names: Sequence[str]) -> bool:
        return not (self.models and names) or any(map(self._matches, names))

    def has_time(self, at: datetime.datetime | None) -> bool:
        if at is None:
            return True
        # Midnight may be a date without its time.
        latest = at + (_DAY if at.time() == datetime.time() and not at.tzinfo else _NO_TIME)
        return not (
            (self.since and _naive(latest) + _leeway(at, self.since) < _naive(self.since))
            or (self.until and _naive(at) - _leeway(at, self.until) > _naive(self.until))
        )

    def _is_chosen(self, name: str) -> bool:
        """With or without a provider before it, as in `zai/glm`."""
        forms = {name.casefold(), name.casefold().rpartition("/")[2]}
        patterns = [model.casefold() for model in self.models]
        return any(f == p or fnmatch.fnmatchcase(f, p) for f in forms for p in patterns)

    def _bound(self, option: str, written: str | None) -> datetime.datetime | None:
        if written is None:
            return None
        if at := values.moment(written, self.date_order, as_days=False):
            return at
        raise InputError(f"{option} takes a date or time such as 2026-09-01T10:00Z")


def _naive(at: datetime.datetime) -> datetime.datetime:
    return at.replace(tzinfo=None)


def _leeway(at: datetime.datetime, bound: datetime.datetime) -> datetime.timedelta:
    """A time that was logged without a zone may be in any."""
    return _FARTHEST_ZONE if bound.tzinfo and not at.tzinfo else _NO_TIME
