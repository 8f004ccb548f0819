"""Which of SGLang's releases the hooks know."""

import re

# Releases whose source the hooks were checked against, as inclusive ranges.
_KNOWN = (((0, 5, 19), (0, 5, 23)), ((1, 0, 0), (1, 0, 1)))
NEWEST = "1.0.1"


def release(version: str) -> tuple[int, ...]:
    match = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    return tuple(map(int, match.groups())) if match else ()


def is_before(version: str, wanted: tuple[int, ...]) -> bool:
    """A build of 0.5.22 with commits of its own calls itself 0.5.23.devN."""
    is_early = re.match(r"v?\d+\.\d+\.\d+[._-]?(dev|a|b|rc)", version) is not None
    return release(version) < wanted or (release(version) == wanted and is_early)


def is_known(version: str) -> bool:
    return any(oldest <= release(version) <= newest for oldest, newest in _KNOWN)
