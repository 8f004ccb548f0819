"""A model's protection: which faults are stopped, which are only reported, and which go unseen.

`kvwatch check` and the agent both take it from here. It rests on what each check made of its
latest requests, as one that is attached may still verify nothing.
"""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from kvwatch.core.findings import Kind
from kvwatch.core.messages import few, printable
from kvwatch.core.reports import ACTIVE, FAILED, PASSED, RACED, Check, EngineReport, Total
from kvwatch.engines.model import DECODE, PREFILL, UNIFIED, Engine

# A check is skipping once it has left out this many of its latest requests, and this share.
LEAST_SKIPPED, LEAST_SKIPPED_SHARE = 3, 0.05
# The request was judged, failed for a client's doing, or had nothing to check. Any other outcome
# is a reason for skipping it.
_NO_SKIPS = (PASSED, FAILED, Kind.MISPAIRED_REQUEST.value, "aborted", "no_kv_buffers", RACED)
_NAMED = 3


class Fault(str, Enum):
    SHORT_HANDOFF = "short_handoff"
    CORRUPT_HANDOFF = "corrupt_handoff"
    FOREIGN_PAGE = "foreign_page"
    WRONG_PREFIX = "wrong_prefix"
    LATE_WRITE = "late_write"
    WRONG_INPUT = "wrong_input"


MEANINGS = {
    Fault.SHORT_HANDOFF: "a handoff that leaves pages unwritten",
    Fault.CORRUPT_HANDOFF: "a handoff that delivers the wrong bytes",
    Fault.FOREIGN_PAGE: "a page that is freed or given away while in use",
    Fault.WRONG_PREFIX: "a prefix hit on another prompt or tenant",
    Fault.LATE_WRITE: "a finished page that is overwritten",
    Fault.WRONG_INPUT: "a forward pass that gets another request's row, tokens or slots",
}
# The check that finds each fault, then the one that counts its requests, then any that only some
# models have.
_CHECKS = {
    Fault.SHORT_HANDOFF: (Check.LENGTH, Check.LENGTH),
    Fault.CORRUPT_HANDOFF: (Check.CHECKSUM, Check.CHECKSUM, Check.STATE_CHECKSUM, Check.METADATA),
    Fault.FOREIGN_PAGE: (Check.OWNERSHIP, Check.OWNERSHIP, Check.STATE_OWNERSHIP),
    Fault.WRONG_PREFIX: (Check.OWNERSHIP, Check.OWNERSHIP, Check.HOST_SEALS, Check.STORAGE_SEALS),
    Fault.LATE_WRITE: (Check.SEALS, Check.OWNERSHIP),
    Fault.WRONG_INPUT: (Check.INPUTS, Check.INPUTS),
}
# The canary finds these two in any round that they strike. It finds the others only by luck.
_OF_A_HANDOFF = (Fault.SHORT_HANDOFF, Fault.CORRUPT_HANDOFF)


class Level(str, Enum):
    """What becomes of a fault, from best to worst."""

    STOPPED = "stopped"
    REPORTED = "reported"
    # No obstacle is known, and nothing shows the check at work.
    UNPROVEN = "unproven"
    UNSEEN = "unseen"


_SEVERITY = {level: place for place, level in enumerate(Level)}


class Watch(str, Enum):
    """How much of a model or an engine the hooks see."""

    WATCHED = "watched"
    UNPROVEN = "unproven"
    PARTLY_WATCHED = "partly_watched"
    UNWATCHED = "unwatched"


@dataclass(frozen=True)
class Cover:
    level: Level
    # It holds no count, so that it stays the same for as long as its cause does.
    why: str


# Of one engine. It lacks the faults that cannot strike there.
Covers = Mapping[Fault, Cover]


@dataclass(frozen=True)
class Protection:
    watch: Watch
    # Each is as good as on the engine where it is worst.
    faults: Covers
    # Those that the hooks miss on some engine, whether or not the canary sees them.
    missed: tuple[Fault, ...]

    def describe(self) -> dict[str, Any]:
        return {
            "watch": self.watch.value,
            "faults": [
                {"fault": f.value, "meaning": MEANINGS[f], "level": c.level.value, "why": c.why}
                for f, c in self.faults.items()
            ],
        }


def of_models(engines: Iterable[Engine]) -> dict[str, Protection]:
    """Without an agent, and so without a canary."""
    by_model = collections.defaultdict(list)
    for engine in engines:
        by_model[engine.model].append(
            (engine.name or engine.source, engine.role, of_engine(engine))
        )
    return {model: of_model(found) for model, found in sorted(by_model.items())}


def of_model(engines: Sequence[tuple[str, str, Covers]], *, is_probed: bool = False) -> Protection:
    """Takes each engine's name, role and covers, and whether the canary is reaching verdicts."""
    roles, faults, missed = {role for _, role, _ in engines}, {}, []
    for fault in Fault:
        found = [(name, covers[fault]) for name, _, covers in engines if fault in covers]
        if not found:
            continue
        cover = _shared(found)
        if cover.level is Level.UNSEEN:
            missed.append(fault)
            if is_probed and fault in _OF_A_HANDOFF:
                cover = Cover(Level.REPORTED, f"only the canary sees it, as {cover.why}")
        elif fault in _OF_A_HANDOFF and DECODE not in roles:
            cover = Cover(Level.UNPROVEN, "handoffs are verified on decode, and none is known")
        faults[fault] = cover
    own = watch_of([cover for _, _, covers in engines for cover in covers.values()])
    watch = watch_of(faults.values()) if own is Watch.WATCHED else own
    return Protection(watch, faults, tuple(missed))


def of_engine(engine: Engine) -> Covers:
    if engine.from_log:
        return alike(engine.role, Level.UNPROVEN, "only its start-up was read")
    return of_ranks(engine.role, engine.reports)


def of_ranks(role: str, reports: Sequence[EngineReport]) -> Covers:
    """Takes the reports of one engine's ranks."""
    if not reports:
        return alike(role, Level.UNSEEN, "no hooks report")
    for report in reports:
        # Such hooks may still fail a request, but they disable nothing and may tell nobody.
        if (state := report.coverage.get(Check.LATCH.value, ACTIVE)) != ACTIVE:
            return alike(role, Level.UNSEEN, f"its hooks obey no latch: {printable(state)}")
    return {fault: _cover(fault, reports) for fault in _faults_of(role)}


def alike(role: str, level: Level, why: str) -> Covers:
    return dict.fromkeys(_faults_of(role), Cover(level, why))


def gravest(covers: Iterable[Cover]) -> Cover:
    return max(covers, key=lambda cover: _SEVERITY[cover.level])


def watch_of(covers: Collection[Cover]) -> Watch:
    levels = {cover.level for cover in covers}
    if levels <= {Level.UNSEEN}:
        return Watch.UNWATCHED
    if Level.UNSEEN in levels:
        return Watch.PARTLY_WATCHED
    return Watch.UNPROVEN if Level.UNPROVEN in levels else Watch.WATCHED


def coverage(reports: Iterable[EngineReport]) -> dict[str, str]:
    """Each check as active, or with the reason why some rank cannot run it or is skipping."""
    found: dict[str, str] = {}
    for report in reports:
        for check, state in (report.coverage | skipping(report)).items():
            if found.get(check, ACTIVE) == ACTIVE:
                found[check] = state
    return found


def skipping(report: EngineReport) -> dict[str, str]:
    """The checks that can run, and yet are leaving requests out, each with its chief reason."""
    return {
        check: reason
        for check in report.counters.checks
        if report.coverage.get(check, ACTIVE) == ACTIVE and (reason := _skipping(report, check))
    }


def skipped(outcomes: Mapping[str, int]) -> dict[str, int]:
    """Of one check's outcomes, those of the requests that it left out."""
    return {reason: count for reason, count in outcomes.items() if reason not in _NO_SKIPS}


def _faults_of(role: str) -> list[Fault]:
    return [fault for fault in Fault if role != UNIFIED or fault not in _OF_A_HANDOFF]


def _shared(found: Sequence[tuple[str, Cover]]) -> Cover:
    """The worst of the engines' covers, with the names of the engines that have it."""
    worst = gravest(cover for _, cover in found)
    if worst.level is Level.STOPPED:
        return worst
    by_cause = collections.defaultdict(list)
    for name, cover in found:
        if cover.level is worst.level:
            by_cause[cover.why].append(name)
    if len(by_cause) == 1 and len(by_cause[worst.why]) == len(found) > 1:
        return Cover(worst.level, f"{worst.why} (on every engine)")
    causes = [f"{why} (on {few(names, _NAMED)})" for why, names in by_cause.items()]
    return Cover(worst.level, few(causes, _NAMED, "; "))


def _cover(fault: Fault, reports: Sequence[EngineReport]) -> Cover:
    finder, counted, *optional = _CHECKS[fault]
    for report in reports:
        for check in (finder, counted, *optional):
            state = report.coverage.get(check.value, ACTIVE if check in optional else "not_started")
            if state != ACTIVE:
                return Cover(Level.UNSEEN, f"the {check.value} check is off: {printable(state)}")
            if reason := _skipping(report, check.value):
                why = f"the {check.value} check skips requests: {printable(reason)}"
                return Cover(Level.UNSEEN, why)
    if doubt := _doubt(fault, [counted, *optional], reports):
        return Cover(Level.UNPROVEN, doubt)
    if leniency := next(filter(None, (_leniency(fault, report) for report in reports)), None):
        return Cover(Level.REPORTED, leniency)
    if fault is Fault.LATE_WRITE:
        return Cover(Level.STOPPED, "by the seals check, after its delay")
    return Cover(Level.STOPPED, f"by the {finder.value} check")


def _doubt(fault: Fault, checks: list[Check], reports: Sequence[EngineReport]) -> str | None:
    """One rank's work shows that a check works: data-parallel ranks may each be idle for long."""
    if fault in _OF_A_HANDOFF and reports[0].facts.role == PREFILL:
        stamped = (report.counters.totals.get(Total.STAMPED_HANDOFFS.value) for report in reports)
        return None if any(stamped) else "no handoff has been stamped yet"
    outcomes = [(report, _latest(report, check.value)) for report in reports for check in checks]
    name = checks[0].value
    if not any(latest.get(PASSED) or latest.get(FAILED) for _, latest in outcomes):
        return f"the {name} check has verified no request yet"
    for report, latest in outcomes:
        if report.recent is None and sum(skipped(latest).values()) >= LEAST_SKIPPED:
            return f"the {name} check has skipped requests, and older hooks do not say when"
    return None


def _leniency(fault: Fault, report: EngineReport) -> str | None:
    """Why this rank would let a request go on though it had found the fault."""
    if report.coverage.get(Check.BLOCKING.value, ACTIVE) != ACTIVE:
        return "its version is unknown, so the checks are provisional: set KVWATCH_ASSUME_VERSION"
    if fault in _OF_A_HANDOFF:
        if report.facts.role == PREFILL:
            return None
        # Older hooks do not list it, and show a pipeline only by what it switches off.
        is_split = report.coverage.get(Check.OWNERSHIP.value) == "unsupported_parallelism"
        assumed = "unsupported_parallelism" if is_split else ACTIVE
        if (reason := report.coverage.get(Check.HANDOFF_BLOCKING.value, assumed)) != ACTIVE:
            return f"a bad handoff cannot be failed: {printable(reason)}"
    return None if report.mode.blocks else f"the mode is {report.mode.value}"


def _skipping(report: EngineReport, check: str) -> str | None:
    latest = _latest(report, check)
    reasons = skipped(latest)
    if sum(reasons.values()) < max(LEAST_SKIPPED, LEAST_SKIPPED_SHARE * sum(latest.values())):
        return None
    return max(sorted(reasons), key=lambda reason: reasons[reason])


def _latest(report: EngineReport, check: str) -> Mapping[str, int]:
    """The recent outcomes can be a second behind the counters, and so lack a check's first."""
    return (report.recent or {}).get(check) or report.counters.checks.get(check, {})
