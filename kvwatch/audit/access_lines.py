"""An HTTP server's access lines, which show answers that a log may have no length for."""

import re

from kvwatch.audit.exposure import Exposure
from kvwatch.audit.loose_ends import Place
from kvwatch.audit.records import Record

_ACCESS = re.compile(r'"(?P<request>[A-Z]{3,7} /\S{0,2000}) HTTP/[\d.]+" (?P<status>\d{3})')
_FOR_TEXT = re.compile(r"POST /[^?]*(?:generate|completions|responses|messages)/?(?:\?|$)")


class AccessLines:
    """Serves one file, and weighs its access lines against its records."""

    def __init__(self, exposure: Exposure, file: str) -> None:
        self.answered = 0
        self._exposure, self._file = exposure, file
        self._answered_in_scope = 0
        self._seen_before = exposure.seen

    def take(self, line: str, outer: Record | str) -> dict[str, str] | None:
        """Its request and status, if it is an access line."""
        if not (access := _ACCESS.search(line)):
            return None
        if not _FOR_TEXT.match(access["request"]):
            return access.groupdict()
        if access["status"].startswith("2"):
            self.answered += 1
            self._answered_in_scope += self._exposure.is_in_scope(Record.of_text(outer or line))
        else:
            self._exposure.open_requests.refused += 1
        return access.groupdict()

    def finish(self) -> None:
        if self._answered_in_scope:
            requests = self._exposure.open_requests
            unlogged = self.answered - (self._exposure.seen - self._seen_before)
            requests.unlogged += min(unlogged, self._answered_in_scope)
            if unlogged > 0 and not requests.first_unlogged:
                requests.first_unlogged = Place(self._file, 0)
