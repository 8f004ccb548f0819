"""Prometheus metrics that count requests.

The ranks of an attention group see the same requests. Each group has one series, under its
leader's rank, so a sum counts a request once.
"""

from collections.abc import Iterator

from prometheus_client.core import Metric

from kvwatch.agent.inventory import watched
from kvwatch.agent.status.metrics.families import RANK, Rows, counter, of_rank
from kvwatch.core.reports import ACTIVE, FAILED, PASSED, Check, EngineReport, Handoff, Total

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


def collect(reports: list[EngineReport]) -> Iterator[Metric]:
    groups = watched.groups(reports)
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
            for outcome, agreed in watched.outcomes(group, check).items():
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
