"""`kvwatch report --csv`: a row for each victim and each request that read it."""

import datetime
from collections.abc import Iterator
from typing import Any

from kvwatch.agent.status import victims
from kvwatch.audit import spreadsheet
from kvwatch.cli import output

COLUMNS = (
    *("victim_request_id", "victim_tenant", "victim_is_probe", "tokens"),
    *("reader_request_id", "reader_tenant", "reader_is_probe", "outcome", "time"),
    *("model", "list_complete", "list_gaps"),
)


def show(report: dict[str, Any]) -> None:
    report = victims.up_to_date(report)
    is_complete, gaps = report["victims_complete"], report["victim_gaps"]
    shared = (report["model"], _word(is_complete), " ".join(gap["code"] for gap in gaps))
    rows = list(_reads(report))
    if not (rows or is_complete):  # a bare header would say that nobody was read
        rows = [(None,) * (len(COLUMNS) - len(shared))]
    spreadsheet.write(output.in_utf8(), COLUMNS, (row + shared for row in rows))
    why = "; ".join(gap["why"] for gap in gaps)
    output.note(
        "The list of victims is complete."
        if is_complete
        else f"Warning: the list of victims is incomplete ({why})."
    )


def _reads(report: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    for victim in sorted(report["victims"], key=lambda victim: victim["is_probe"]):
        for read in victim["reads"]:
            result, time = victims.outcome([read]), _moment(read["time"])
            yield (*_request(victim), read["tokens"], *_request(read), result, time)


def _request(request: dict[str, Any]) -> tuple[object, ...]:
    return request["request_id"], request["tenant"], _word(request["is_probe"])


def _word(is_so: bool) -> str:
    return "yes" if is_so else "no"


def _moment(timestamp: float | None) -> str | None:
    if timestamp is None:
        return None
    at = datetime.datetime.fromtimestamp(timestamp, datetime.timezone.utc)
    return at.isoformat(timespec="seconds")
