"""Runs every check that only reads, and reduces the results to a verdict."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum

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
from kvwatch.survey.protection import Protection, Watch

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


class Verdict(str, Enum):
    SAFE = "safe"
    UNSAFE = "unsafe"
    CANNOT_TELL = "cannot tell"


def run(deployment: Deployment, unreadable: Mapping[str, str]) -> list[Result]:
    fix = "check the address and KVWATCH_API_KEY, or give a log of a whole start-up"
    return [
        *(Result(pool.CHECK, name, Status.UNKNOWN, why, fix) for name, why in unreadable.items()),
        *(result for check in _CHECKS for result in check.run(deployment)),
    ]


def counts_against(result: Result, *, strict: bool) -> Verdict:
    if result.status is Status.FAIL or (strict and result.status is Status.WARN):
        return Verdict.UNSAFE
    if result.status is Status.UNKNOWN and (strict or result.decisive or result.check in ESSENTIAL):
        return Verdict.CANNOT_TELL
    return Verdict.SAFE


def verdict(results: Sequence[Result], *, strict: bool) -> Verdict:
    found = {counts_against(result, strict=strict) for result in results}
    if Verdict.UNSAFE in found:
        return Verdict.UNSAFE
    return Verdict.SAFE if found == {Verdict.SAFE} else Verdict.CANNOT_TELL


def in_words(found: Verdict, protections: Iterable[Protection]) -> str:
    """Sound settings are not called plain "safe" while a fault is known to go unseen."""
    watches = {protection.watch for protection in protections}
    if found is not Verdict.SAFE or not watches & {Watch.PARTLY_WATCHED, Watch.UNWATCHED}:
        return found.value
    return "unwatched" if watches == {Watch.UNWATCHED} else "partly watched"
