"""Prometheus metrics of each engine rank: its pool, its hooks and its requests.

The ranks of an attention group see the same requests. Each group has one series, under its
leader's rank, so a sum counts a request once.
"""

from collections.abc import Iterator

from prometheus_client.core import Metric

from kvwatch.agent.inventory import inventory
from kvwatch.agent.inventory.ranks import LIVE, STOPPED
from kvwatch.agent.status.metrics.families import RANK, Rows, counter, gauge, of_rank
from kvwatch.agent.status.snapshot import Snapshot
from kvwatch.core.reports import (
    ACTIVE,
    FAILED,
    PASSED,
    Check,
    Counters,
    EngineFacts,
    EngineReport,
    Gauge,
    Handoff,
    Total,
)
from kvwatch.engines import protection
from kvwatch.engines.model import Engine
from kvwatch.engines.protection import Watch
from kvwatch.preflight.results import Status

# Metric -> the engine fact behind it, and its help.
_SIZES = {
    "kv_pool_tokens": ("pool_tokens", "Tokens that the KV pool holds."),
    "context_length_tokens": ("context_length", "The model's context length."),
    "input_limit_tokens": ("input_limit", "The longest prompt that the engine admits."),
    "page_size_tokens": ("page_size", "Tokens in one page."),
}
_GAUGES = {
    Gauge.POOL_USED_TOKENS: "Tokens of the pool that requests or the prefix cache hold.",
    Gauge.LATE_WRITE_DELAY_STEPS: "The most steps until a write to a sealed page is found.",
    Gauge.LATE_WRITE_DELAY_SECONDS: "That delay in seconds, at the pace of the last 64 steps.",
}
_DECODE_TOTALS = {
    Total.RESERVED_TOKENS: ("transfer_reserved_tokens", "Tokens reserved for stamped handoffs."),
    Total.WRITTEN_TOKENS: ("transfer_written_tokens", "Reserved tokens that prefill sent."),
    Total.RESERVED_PAGES: ("transfer_reserved_pages", "Pages reserved for stamped handoffs."),
    Total.WRITTEN_PAGES: ("transfer_written_pages", "Reserved pages that prefill sent."),
    Total.UNWRITTEN_PAGES: ("unwritten_pages", "Reserved pages that lacked some of their tokens."),
    Total.MID_TRANSFER_ABORTS: ("mid_transfer_aborts", "Requests aborted during their transfer."),
    Total.UNSAFE_RELEASES: ("unsafe_releases", "Releases with a remote write unacknowledged."),
}
# On decode these give every request an outcome, and so start at zero.
_COUNTED = (Check.LENGTH, Check.CHECKSUM, Check.OWNERSHIP)


def collect(now: Snapshot, reports: list[EngineReport]) -> Iterator[Metric]:
    yield from _sizes(now, reports)
    yield from _coverage(now, reports)
    yield from _hooks([(of_rank(report.facts), report.counters) for report in reports])
    yield from _preflight(now)


def _sizes(now: Snapshot, reports: list[EngineReport]) -> Iterator[Metric]:
    sized: list[tuple[list[str], EngineFacts | Engine]] = [
        *((of_rank(report.facts), report.facts) for report in reports),
        *(([e.model, e.name, e.role, ""], e) for e in now.unreported),
    ]
    for name, (fact, text) in _SIZES.items():
        rows: Rows = [(names, v) for names, e in sized if (v := getattr(e, fact)) is not None]
        yield gauge(name, text, RANK, rows)
    text = "The pool less the context length. Below 0, a prompt that fits the model may not fit."
    rows = ((n, e.pool_tokens - e.context_length) for n, e in sized if e.context_length is not None)
    yield gauge("kv_pool_headroom_tokens", text, RANK, rows)
    for kind, text in _GAUGES.items():
        rows = [(of_rank(r.facts), r.gauges[kind.value]) for r in reports if kind.value in r.gauges]
        yield gauge(kind.value, text, RANK, rows)


def _coverage(now: Snapshot, reports: list[EngineReport]) -> Iterator[Metric]:
    rows: Rows = (
        (of_rank(r.report.facts), r.state == LIVE) for r in now.ranks if r.state != STOPPED
    )
    yield gauge("engine_up", "1 while the rank reports, 0 once it has gone silent.", RANK, rows)
    seen = (e for model in now.models for e in model.engines if e.ranks or e.surveyed)
    rows = (([e.model, e.engine, e.role], e.watch in (Watch.WATCHED, Watch.UNPROVEN)) for e in seen)
    text = "0 while some fault would go unseen on the engine."
    yield gauge("engine_watched", text, RANK[:3], rows)
    text = "1 if the rank can run the check, and is not skipping its requests."
    checks = ((r.facts, *check) for r in reports for check in protection.coverage([r]).items())
    rows = ((of_rank(facts, check), state == ACTIVE) for facts, check, state in checks)
    yield gauge("check_active", text, [*RANK, "check"], rows)


def _hooks(ranks: list[tuple[list[str], Counters]]) -> Iterator[Metric]:
    rows: Rows = ((names, sum(counters.hook_errors.values())) for names, counters in ranks)
    yield counter("hook_errors", "Exceptions caught inside the hooks.", RANK, rows)
    rows = ((names, counters.totals.get(Total.LOST_EVENTS.value, 0)) for names, counters in ranks)
    yield counter("lost_events", "Findings that the rank had no room for.", RANK, rows)
    rows = (([*names, hook], busy_s) for names, c in ranks for hook, busy_s in c.hook_s.items())
    yield counter("hook_busy_seconds", "Time in a hook while it was timed.", [*RANK, "hook"], rows)
    text = "How long the hooks were timed: 1 s in every 10."
    yield counter("hook_timed_seconds", text, RANK, ((names, c.timed_s) for names, c in ranks))


def _preflight(now: Snapshot) -> Iterator[Metric]:
    worst: dict[str, dict[str, Status]] = {}
    for result in sorted(now.preflight, key=lambda r: list(Status).index(r.status)):
        for name in result.engines:
            worst.setdefault(name, {})[result.check] = result.status
    rows: Rows = (
        ([e.model, e.name, e.role, check, option.value], option is found)
        for e in now.checked
        for check, found in worst.get(e.name, {}).items()
        for option in Status
    )
    text = "1 for a preflight check's worst result on the engine."
    yield gauge("preflight", text, [*RANK[:3], "check", "result"], rows)
    held = {name for model in now.models for name in model.held_engines}
    rows = (([e.model, e.name, e.role], e.name in held) for e in now.checked)
    yield gauge("engine_held", "1 while /readyz holds a new engine back.", RANK[:3], rows)


def of_requests(reports: list[EngineReport]) -> Iterator[Metric]:
    groups = inventory.groups(reports)
    yield from _handoffs([group[0] for group in groups if group[0].facts.role == "decode"])
    yield from _checks(groups)
    yield _checksums([report for report in reports if report.facts.role == "decode"])


def _handoffs(leaders: list[EngineReport]) -> Iterator[Metric]:
    for total, (name, text) in _DECODE_TOTALS.items():
        rows: Rows = [(of_rank(r.facts), r.counters.totals.get(total.value, 0)) for r in leaders]
        yield counter(name, text, RANK, rows)
    results = [result.value for result in Handoff]
    rows = ((of_rank(r.facts, n), r.counters.handoffs.get(n, 0)) for r in leaders for n in results)
    text = f"Handoffs that reached decode: {', '.join(results)}."
    yield counter("handoffs", text, [*RANK, "result"], rows)


def _checks(groups: list[list[EngineReport]]) -> Iterator[Metric]:
    ran, skipped = list[tuple[list[str], int]](), list[tuple[list[str], int]]()
    for group in groups:
        leader = group[0]
        known = {check for report in group for check in report.counters.checks}
        counted = _COUNTED if leader.facts.role == "decode" else [Check.OWNERSHIP]
        known |= {check.value for check in counted if leader.coverage.get(check.value) == ACTIVE}
        for check in sorted(known):
            for outcome, agreed in inventory.outcomes(group, check).items():
                rows = ran if outcome in (PASSED, FAILED) else skipped
                rows.append((of_rank(leader.facts, check, outcome), agreed))
    text = "Requests that a check verified or failed."
    yield counter("checks", text, [*RANK, "check", "result"], ran)
    text = "Requests on which a check did not run."
    yield counter("checks_skipped", text, [*RANK, "check", "reason"], skipped)


def _checksums(decoding: list[EngineReport]) -> Metric:
    rows = []
    for report in decoding:
        outcomes = report.counters.checks.get(Check.CHECKSUM.value, {})
        counts = {"match": outcomes.get(PASSED, 0), "mismatch": outcomes.get(FAILED, 0)}
        counts["skipped"] = sum(outcomes.values()) - sum(counts.values())
        rows += [(of_rank(report.facts, result), count) for result, count in counts.items()]
    text = "Checksums of each rank's own bytes: match, mismatch or skipped."
    return counter("checksums", text, [*RANK, "result"], rows)
