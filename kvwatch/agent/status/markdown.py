"""An incident's report as Markdown. Every value is shown as text, whatever it holds."""

import datetime
import re
from collections.abc import Iterable, Sequence
from typing import Any

from kvwatch.agent.status import victims
from kvwatch.core.messages import printable

_OUTCOMES = {
    victims.SERVED: "**may have reached a client**",
    victims.PROBE_ONLY: "read only by kvwatch's probes",
    victims.BLOCKED: "blocked",
}
_PROBES = "A probe's answer is judged in memory and dropped."


def markdown(report: dict[str, Any]) -> str:
    report = victims.up_to_date(report)
    end = _moment(report["end"]) if report["end"] else "still open"
    readers, reading_probes = _apart(report["readers"])
    exposed, exposed_probes = _apart(report["victims"])
    reached = sum(victim["outcome"] == victims.SERVED for victim in exposed)
    served = sum(reader["served"] for reader in readers)
    lines = [
        f"# Incident report: {report['class']} on {_code(report['model'])}",
        "",
        f"- Deployment: {_code(report['deployment'])}",
        f"- Start: {_moment(report['start'])}",
        f"- End: {end}",
        f"- Findings: {report.get('finding_count', len(report['findings']))}",
        f"- Requests that read others' pages, or were about to: {len(readers)}, {served} served",
        f"- Requests that were exposed: {len(exposed)}, {reached} to a client",
        f"- kvwatch's own probes, apart from those: {len(reading_probes)} that read,"
        f" {len(exposed_probes)} exposed",
        f"- Nodes that answered: {', '.join(map(_code, report['answered']))}",
        f"- Written: {_moment(report['written'])}",
    ]
    gaps = {
        "some nodes did not answer": report["unanswered"],
        "some findings are not stored yet, so write it again": report.get("findings_waiting"),
        # An agent that gives no count takes its requests only from the findings that it lists.
        "there are too many findings": report["is_cut_short"] and "finding_count" not in report,
    }
    if why := "; ".join(why for why, is_so in gaps.items() if is_so):
        lines += ["", f"**This report is incomplete: {why}.**"]
    if report["victims_complete"]:
        lines += ["", "The list of victims is complete: every read that was found was seen whole."]
    else:
        lines += ["", "**The list of victims is incomplete.** The reasons:", ""]
        lines += [f"- {gap['why']}" for gap in report["victim_gaps"]]
    lines += _section(
        "Timeline",
        ("Time", "What", "Node", "Who", "Detail"),
        (
            (
                _moment(e["time"]),
                e["action"].replace("_", " ") + (" (forced)" if e["forced"] else ""),
                *map(_cell, (e["node"], e["actor"], e["reason"])),
            )
            for e in report["timeline"]
        ),
    )
    lines += _readers("Requests that read", readers)
    lines += _victims("Requests that were exposed", exposed)
    if reading_probes:
        lines += _readers("kvwatch's probes that read", reading_probes, _PROBES)
    if exposed_probes:
        lines += _victims("kvwatch's probes that were exposed", exposed_probes)
    lines += _section(
        "Nodes that did not answer",
        ("Node", "Why"),
        ((_cell(node["node"]), _cell(node["why"])) for node in report["unanswered"]),
    )
    return "\n".join(lines)


def _apart(requests: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Those of customers, and the probes."""
    return [r for r in requests if not r["is_probe"]], [r for r in requests if r["is_probe"]]


def _readers(title: str, readers: list[dict[str, Any]], note: str = "") -> list[str]:
    rows = (
        (
            _moment(r["time"]),
            *map(_cell, (r["request_id"], r["tenant"] or "", r["node"], r["kind"])),
            _fate(r),
            "all listed" if r["victims_complete"] else "**may be missing**",
        )
        for r in readers
    )
    columns = ("Time", "Request", "Tenant", "Node", "Kind", "Outcome", "Its victims")
    return _section(title, columns, rows, note)


def _victims(title: str, exposed: list[dict[str, Any]]) -> list[str]:
    rows = (
        (
            *map(_cell, (v["request_id"] or "", v["tenant"] or "")),
            "unknown" if v["tokens"] is None else f"{v['tokens']:,}",
            ", ".join(map(_read, v["reads"])),
            _OUTCOMES[v["outcome"]],
        )
        for v in exposed
    )
    return _section(title, ("Request", "Tenant", "Tokens", "Read by", "Outcome"), rows)


def _read(read: dict[str, Any]) -> str:
    name = _cell(read["request_id"]) if read["request_id"] else "an unknown request"
    tenant = f" of {_cell(read['tenant'])}" if read["tenant"] else ""
    return f"{name}{tenant} ({'a probe, ' * read['is_probe']}{_fate(read)})"


def _fate(reader: dict[str, Any]) -> str:
    if not reader["served"]:
        return "blocked"
    return "answer dropped" if reader["is_probe"] else "**served**"


def _section(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], note: str = ""
) -> list[str]:
    body = [f"| {' | '.join(row)} |" for row in rows]
    table = (
        [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", *body] if body else ["None."]
    )
    return ["", f"## {title}", "", *([note, ""] if note else []), *table]


def _moment(timestamp: float) -> str:
    at = datetime.datetime.fromtimestamp(timestamp, datetime.timezone.utc)
    return f"{at:%Y-%m-%d %H:%M:%S}.{at.microsecond // 1000:03}Z"


def _code(text: str) -> str:
    """In a code span nothing is markup, and no address becomes a link."""
    text = printable(text, len(text))
    if not text.strip():
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text or text != text.strip() else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _cell(text: str) -> str:
    return _code(text).replace("|", "\\|")
