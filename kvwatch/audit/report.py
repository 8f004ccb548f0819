"""Says what an audit found, and what it cannot know."""

import csv
import dataclasses
import json
from typing import Any, TextIO

from kvwatch.audit.exposure import Exposure, Response

LIMITS = (
    "Logs cannot show whose data was read, or whether an answer revealed any. Nor do they show"
    " requests that were never logged or were cut off in mid-stream, or leaks from other causes,"
    " which need no long prompt."
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def headline(exposure: Exposure) -> str:
    among = f"among {_counted(exposure.records, 'request')}"
    over = f"a prompt of more than {exposure.limit} tokens"
    if not exposure.count:
        rest = ", but some lines could not be read" if exposure.unreadable else ""
        return f"No successful response had {over}, {among}{rest}."
    when = ""
    if exposure.first and exposure.last:
        first, last = (at.isoformat(timespec="seconds") for at in (exposure.first, exposure.last))
        when = f", from {first} to {last}"
    return (
        f"{_counted(exposure.count, 'successful response')} had {over}, {among}{when}."
        " They may have held other customers' data."
    )


def notes(exposure: Exposure) -> list[str]:
    remarks = {
        "Longer prompts that failed, which are not listed": exposure.failed,
        "Prompts of exactly the limit, which are not listed (before 1.0 SGLang rejects a prompt of"
        " exactly max_req_input_len, so give one less than that)": exposure.at_limit,
        "Responses listed although the log does not say that they succeeded": (
            exposure.unknown_outcome
        ),
        "Responses left out of the time range, as their time is missing or ambiguous (see"
        " --date-order and --column time=NAME)": exposure.unknown_time,
        "Lines that could not be read, and may hold more": exposure.unreadable,
    }
    said = [f"{remark}: {count}." for remark, count in remarks.items() if count]
    said += [
        f"  {problem.file}{f', line {problem.line}' if problem.line else ''}: {problem.why}"
        for problem in exposure.problems
    ]
    if exposure.zoneless_time:
        said.append("Times without a zone are shown as they were logged.")
    return [*said, LIMITS]


def in_words(exposure: Exposure) -> str:
    return "\n".join([headline(exposure), *notes(exposure)])


def write_json(exposure: Exposure, out: TextIO) -> None:
    summary: dict[str, Any] = {
        "limit": exposure.limit,
        "count": exposure.count,
        "first": exposure.first and exposure.first.isoformat(),
        "last": exposure.last and exposure.last.isoformat(),
        "tenants": [{"tenant": name, "count": n} for name, n in exposure.tenants.most_common()],
        "requests": exposure.records,
        "failed_over_limit": exposure.failed,
        "at_limit": exposure.at_limit,
        "unreadable_lines": exposure.unreadable,
        "unreadable_examples": [dataclasses.asdict(problem) for problem in exposure.problems],
        "summary": headline(exposure),
        "notes": notes(exposure),
    }
    out.write(json.dumps(summary, indent=2).removesuffix("\n}") + ',\n  "responses": [')
    for number, response in enumerate(exposure.responses()):
        out.write(f"{',' if number else ''}\n    {json.dumps(vars(response))}")
    out.write("\n  ]\n}\n")


def write_csv(exposure: Exposure, out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(field.name for field in dataclasses.fields(Response))
    for response in exposure.responses():
        writer.writerow(map(_as_text, vars(response).values()))


def _as_text(cell: object) -> object:
    """Keeps a spreadsheet from running a tenant's name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
