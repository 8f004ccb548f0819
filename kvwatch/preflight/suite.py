"""Runs every check that only reads, and reduces the results to a verdict."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum

from kvwatch.engines.protection import Protection, Watch
from kvwatch.preflight import (
    agreement,
    auto_truncate,
    build,
    deferred_release,
    detection,
    input_limit,
    pool,
    transfer_batches,
)
from kvwatch.preflight.results import Deployment, Result, Status

_CHECKS = (
    pool,
    input_limit,
    auto_truncate,
    build,
    deferred_release,
    transfer_batches,
    agreement,
    detection,
)
# The comparison behind the leak. A deployment is never called safe without it.
ESSENTIAL = (pool.CHECK, input_limit.CHECK)


class Safety(str, Enum):
    SAFE = "safe"
    UNSAFE = "unsafe"
    CANNOT_TELL = "cannot tell"


def run(deployment: Deployment, unreadable: Mapping[str, str]) -> list[Result]:
    fix = "check the address and KVWATCH_API_KEY, or give a log of a whole start-up"
    return [
        *(Result(pool.CHECK, name, Status.UNKNOWN, why, fix) for name, why in unreadable.items()),
        *(result for check in _CHECKS for result in check.run(deployment)),
    ]


def counts_against(result: Result, *, strict: bool) -> Safety:
    if result.status is Status.FAIL or (strict and result.status is Status.WARN):
        return Safety.UNSAFE
    if result.status is Status.UNKNOWN and (strict or result.decisive or result.check in ESSENTIAL):
        return Safety.CANNOT_TELL
    return Safety.SAFE


def verdict(results: Sequence[Result], *, strict: bool) -> Safety:
    found = {counts_against(result, strict=strict) for result in results}
    if Safety.UNSAFE in found:
        return Safety.UNSAFE
    return Safety.SAFE if found == {Safety.SAFE} else Safety.CANNOT_TELL


def in_words(found: Safety, protections: Iterable[Protection]) -> str:
    """Sound settings are not called plain "safe" while a fault is known to go unseen."""
    watches = {protection.watch for protection in protections}
    if found is not Safety.SAFE or not watches & {Watch.PARTLY_WATCHED, Watch.UNWATCHED}:
        return found.value
    return "unwatched" if watches == {Watch.UNWATCHED} else "partly watched"
