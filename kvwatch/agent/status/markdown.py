"""An incident's report as Markdown. Every value is shown as text, whatever it holds."""

import datetime
import re
from collections.abc import Iterable, Sequence
from typing import Any

from kvwatch.core.messages import printable


def markdown(report: dict[str, Any]) -> str:
    end = _moment(report["end"]) if report["end"] else "still open"
    readers, exposed = report["readers"], report["exposed"]
    served = sum(reader["served"] for reader in readers)
    lines = [
        f"# Incident report: {report['class']} on {_code(report['model'])}",
        "",
        f"- Deployment: {_code(report['deployment'])}",
        f"- Start: {_moment(report['start'])}",
        f"- End: {end}",
        f"- Findings: {report.get('finding_count', len(report['findings']))}",
        f"- Requests that read others' pages, or were about to: {len(readers)}, {served} served",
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
    lines += _section(
        "Requests that read",
        ("Time", "Request", "Node", "Kind", "Outcome"),
        (
            (
                _moment(r["time"]),
                *map(_cell, (r["request_id"], r["node"], r["kind"])),
                "**served**" if r["served"] else "blocked",
            )
            for r in readers
        ),
    )
    lines += _section(
        "Requests that were exposed",
        ("Request", "Read by", "Outcome"),
        (
            (
                _cell(r["request_id"]),
                ", ".join(map(_cell, r["read_by"])),
                "**may have reached a client**" if r["served"] else "blocked",
            )
            for r in exposed
        ),
        "A finding names one earlier owner of its pages, where that is known. There may be others.",
    )
    lines += _section(
        "Nodes that did not answer",
        ("Node", "Why"),
        ((_cell(node["node"]), _cell(node["why"])) for node in report["unanswered"]),
    )
    return "\n".join(lines)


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
