"""Says what an audit found, and what it cannot know."""

import dataclasses
import json
from typing import Any, TextIO

from kvwatch.audit import fields, spreadsheet
from kvwatch.audit.exposure import Exposure, Problem, Response

LIMITS = (
    "Logs cannot show whose data was read, or whether an answer revealed any. Nor do they show"
    " requests that were never logged, or leaks from other causes, which need no long prompt."
)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def exit_status(exposure: Exposure) -> int:
    return 1 if exposure.count else 0 if exposure.is_whole else 3


def headline(exposure: Exposure) -> str:
    among = f"among {_counted(exposure.records, 'request')}"
    over = f"a prompt of more than {exposure.limit} tokens"
    if not exposure.count and exposure.is_whole:
        return f"No response had {over}, {among}."
    if not exposure.count:
        judged = _counted(exposure.records, "request")
        return (
            f"Cannot tell whether a response had {over}: {_gaps(exposure)}."
            f" None had among the {judged} that could be judged."
        )
    when = ""
    if exposure.first and exposure.last:
        first, last = (at.isoformat(timespec="seconds") for at in (exposure.first, exposure.last))
        when = f", from {first} to {last}"
    more = "" if exposure.is_whole else f" There may be more: {_gaps(exposure)}."
    return (
        f"{_counted(exposure.count, 'response')} had {over}, {among}{when}."
        f" They may have held other customers' data.{more}"
    )


def _gaps(exposure: Exposure) -> str:
    gaps = {
        "the length of {} is unknown": (exposure.unknown_length, "request"),
        "the input is unreadable or cut in {}": (
            exposure.unreadable - exposure.unknown_length,
            "place",
        ),
        "{} could not be confirmed": (exposure.unproven_probes, "probe"),
    }
    return ", and ".join(gap.format(_counted(*count)) for gap, count in gaps.items() if count[0])


def where(place: Problem | Response) -> str:
    line = f", line {place.line}" if place.line else ""
    return f"{place.file}{line}{f', {place.item}' if place.item else ''}"


def notes(exposure: Exposure) -> list[str]:
    remarks = {
        "Requests left out by --model, --since or --until": exposure.left_out,
        "Longer prompts that failed, which are not listed": exposure.failed,
        "Longer prompts with the id of a kvwatch probe, which --json lists apart": (
            exposure.probe_count
        ),
        "Prompts of exactly the limit, which are not listed (before 1.0 SGLang rejects a prompt of"
        " exactly max_req_input_len, so give one less than that)": exposure.at_limit,
        "Responses that were interrupted after tokens were sent": exposure.interrupted,
        "Responses listed although the log does not say that they succeeded": (
            exposure.unknown_outcome
        ),
        "Responses left out of the time range, as their time is missing or ambiguous (see"
        " --date-order and --column time=NAME)": exposure.unknown_time,
        "Requests and lines that could not be judged, and may hold more": (
            exposure.unreadable + exposure.unproven_probes
        ),
    }
    said = [f"{remark}: {count}." for remark, count in remarks.items() if count]
    said += [f"  {where(problem)}: {problem.why}" for problem in exposure.problems]
    if exposure.unknown_length and fields.TOKENS not in exposure.fields:
        said.append("If the logs have a count, name it with --column prompt_tokens=NAME.")
    if len(exposure.models) > 1:
        models = (f"{name or 'not logged'} ({n})" for name, n in exposure.models.most_common())
        said.append(f"Models: {', '.join(models)}. A limit is one model's; choose it with --model.")
    if exposure.other_models:
        said.append(f"Models left out: {', '.join(sorted(exposure.other_models))}.")
    if exposure.zoneless_time:
        said.append("Times without a zone are shown as they were logged.")
    if exposure.fields:
        used = (f"{field} from {' or '.join(names)}" for field, names in exposure.fields.items())
        said.append(f"Fields used: {'; '.join(used)}.")
    return [*said, *exposure.remarks, LIMITS]


def in_words(exposure: Exposure) -> str:
    return "\n".join([headline(exposure), *notes(exposure)])


def write_json(exposure: Exposure, out: TextIO) -> None:
    summary: dict[str, Any] = {
        "limit": exposure.limit,
        "count": exposure.count,
        "first": exposure.first and exposure.first.isoformat(),
        "last": exposure.last and exposure.last.isoformat(),
        "tenants": [{"tenant": name, "count": n} for name, n in exposure.tenants.most_common()],
        "models": [{"model": name, "count": n} for name, n in exposure.models.most_common()],
        "complete": exposure.is_whole,
        "requests": exposure.records,
        "left_out": exposure.left_out,
        "unknown_length": exposure.unknown_length,
        "failed_over_limit": exposure.failed,
        "at_limit": exposure.at_limit,
        "unreadable_lines": exposure.unreadable,
        "unreadable_examples": [dataclasses.asdict(problem) for problem in exposure.problems],
        "probes": exposure.probe_count,
        "unconfirmed_probes": exposure.unproven_probes,
        "probe_responses": [vars(probe) for probe in exposure.probes],
        "fields": exposure.fields,
        "summary": headline(exposure),
        "notes": notes(exposure),
    }
    out.write(json.dumps(summary, indent=2).removesuffix("\n}") + ',\n  "responses": [')
    for number, response in enumerate(exposure.responses()):
        out.write(f"{',' if number else ''}\n    {json.dumps(vars(response))}")
    out.write("\n  ]\n}\n")


def write_csv(exposure: Exposure, out: TextIO) -> None:
    columns = (field.name for field in dataclasses.fields(Response))
    spreadsheet.write(out, columns, (vars(response).values() for response in exposure.responses()))
