"""What is said of victims, alike in a report, its CSV, the status page and `kvwatch findings`."""

from collections.abc import Mapping, Sequence
from typing import Any

SERVED, PROBE_ONLY, BLOCKED = "served", "probe_only", "blocked"
# Why a list of victims is incomplete.
GAPS = {
    "unnamed_tokens": "tokens that were read, and whose owners are not known",
    "partial": "requests that may have read more than was seen",
    "no_exposure": (
        "requests with a finding that does not list its victims, as from older hooks, an engine"
        " without a ledger, the tripwire, or decode passing on a fault that prefill found"
    ),
    "canary": "leaks seen by the canary, which cannot tell whose pages it read",
    "blind": "`blind` findings, so that other findings may be missing",
    "unanswered": "nodes that did not answer",
    "waiting": "findings that are not stored yet, so write the report again",
    "no_leak_finding": "no finding shows a leak, so none says whose pages were read",
    "older_agent": "the agent is of an older release, which names one victim for each finding",
}
_UNCOUNTED = ("no_leak_finding", "older_agent")


def outcome(reads: Sequence[Mapping[str, Any]]) -> str:
    """The gravest among them. A probe's answer is judged in memory and dropped."""
    served = [read for read in reads if read["served"]]
    if not served:
        return BLOCKED
    return PROBE_ONLY if all(read["is_probe"] for read in served) else SERVED


def verdict(counts: Mapping[str, int]) -> dict[str, Any]:
    """A report's fields for these counts of `GAPS`."""
    gaps = [
        {"code": code, "count": n, "why": why if code in _UNCOUNTED else f"{why}: {n:,}"}
        for code, why in GAPS.items()
        if (n := counts.get(code))
    ]
    return {"victims_complete": not gaps, "victim_gaps": gaps}


def up_to_date(report: dict[str, Any]) -> dict[str, Any]:
    """An older agent's report gets the fields that it lacks."""
    if "victims" in report:
        return report
    unknown = {"tenant": None, "is_probe": False, "tokens": None}
    served = {reader["request_id"]: reader["served"] for reader in report["readers"]}
    found = []
    for old in report["exposed"]:
        reads = [
            unknown | {"request_id": name, "time": None, "served": served.get(name, old["served"])}
            for name in old["read_by"] or [None]
        ]
        result = SERVED if old["served"] else BLOCKED
        found.append(unknown | {"request_id": old["request_id"], "outcome": result, "reads": reads})
    gaps = {
        "older_agent": 1,
        "unanswered": len(report["unanswered"]),
        "waiting": report.get("findings_waiting", 0),
    }
    readers = [unknown | {"victims_complete": False} | reader for reader in report["readers"]]
    return report | {"readers": readers, "victims": found} | verdict(gaps)


def summary(finding: Mapping[str, Any]) -> str:
    """Of one listed finding. Empty where it has no exposure."""
    if not (exposure := finding.get("exposure")):
        return ""
    count, unnamed = exposure["victim_count"], exposure["unnamed_tokens"]
    parts = [f"{count:,} request{'s' * (count != 1)}, {exposure['victim_tokens']:,} tokens"]
    parts += [f"{unnamed:,} tokens of unknown owners"] * bool(unnamed)
    return "; ".join(parts + ["there may be more"] * exposure["is_partial"])
