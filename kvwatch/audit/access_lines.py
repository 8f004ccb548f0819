"""An HTTP server's access lines, which show answers that a log may have no length for."""

import re

from kvwatch.audit.exposure import Exposure
from kvwatch.audit.loose_ends import Place
from kvwatch.audit.records import Record

_ACCESS = re.compile(
    r'"POST /[\w/-]{0,80}(?:generate|completions|responses|messages)(?:\?\S*)?'
    r' HTTP/[\d.]+" (\d{3})'
)


class AccessLines:
    """Serves one file, and weighs its access lines against its records."""

    def __init__(self, exposure: Exposure, file: str) -> None:
        self.answered = 0
        self._exposure, self._file = exposure, file
        self._answered_in_scope = 0
        self._seen_before = exposure.seen

    def take(self, line: str, outer: Record | str) -> str | None:
        """The status, if it is the access line of a request for text."""
        if not (access := _ACCESS.search(line)):
            return None
        if access[1].startswith("2"):
            self.answered += 1
            self._answered_in_scope += self._exposure.is_in_scope(Record.of_text(outer or line))
        else:
            self._exposure.open_requests.refused += 1
        return access[1]

    def finish(self) -> None:
        if self._answered_in_scope:
            requests = self._exposure.open_requests
            unlogged = self.answered - (self._exposure.seen - self._seen_before)
            requests.unlogged += min(unlogged, self._answered_in_scope)
            if unlogged > 0 and not requests.first_unlogged:
                requests.first_unlogged = Place(self._file, 0)
