"""Puts one incident together from every node's findings and history."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from kvwatch.agent.fleet.base import Fleet, Message
from kvwatch.agent.model import history
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.history import Event
from kvwatch.agent.model.members import LOST
from kvwatch.agent.model.policy import LEAK
from kvwatch.agent.process.urgency import giving_way
from kvwatch.agent.status import victims
from kvwatch.agent.status.findings import ASK_S, FindingLists, tagged
from kvwatch.agent.status.report_rows import Rows
from kvwatch.agent.storage.database import Database
from kvwatch.core import records
from kvwatch.core.folder import Folder
from kvwatch.core.markers import CanaryKey
from kvwatch.core.messages import FormatError, KvwatchError

# One answer must fit in one of the store's values. An agent gives fewer where they are large.
_FINDINGS_AT_ONCE = 1000
# The earliest are listed. Readers and victims are taken from all, and have no limit.
MAX_REPORTED_FINDINGS = 50_000
_ADDED_AT_ONCE = 100
_HISTORY = 2000
# A page is resolved, and workers are restored, just after the enable that ends an incident.
_AFTERMATH_S = 120.0
Span = tuple[float, float]


class NothingToReportError(KvwatchError):
    pass


@dataclasses.dataclass(frozen=True)
class IncidentReports:
    deployment: str
    folder: Folder
    db: Database
    fleet: Fleet
    lists: FindingLists
    clocks: Clocks

    def answer_history(self, question: Message) -> Message:
        model = question["model"]
        return {
            "events": self.db.events(_HISTORY, model),
            "incidents": self.db.incidents(_HISTORY, model),
        }

    @contextlib.contextmanager
    def streamed(self, model: str | None, number: int | None, findings: int) -> Iterator[Message]:
        """On incident `number` of this agent, or else the latest of the model or the deployment.

        Its long lists are iterators.
        """
        key = None
        with contextlib.suppress(OSError, FormatError):  # probes then count as customers
            key = CanaryKey.decode(self.folder.canary_key.read_bytes())
        with contextlib.closing(Rows(self.folder.private, findings, key)) as rows:
            yield self._gather(model, number, rows) | {"is_cut_short": rows.count > findings}

    def _gather(self, model: str | None, number: int | None, rows: Rows) -> Message:
        anchor = self.db.incident(number) if number else None
        if number and (anchor is None or model not in (None, anchor["model"])):
            raise NothingToReportError(
                f"this agent has no incident {number}" + (" of that model" if model else "")
            )
        answers = self.fleet.ask(
            "history", {"model": anchor["model"] if anchor else model}, ASK_S, self.answer_history
        )
        incidents = tagged(answers, "incidents")
        known = [field.name for field in dataclasses.fields(Event)]
        distinct = {Event(*(e[name] for name in known)) for a in answers.given for e in a["events"]}
        events = sorted(distinct, key=lambda e: (e.time, e.action, e.node, e.actor, e.reason))
        model, name, (start, end) = _choose(anchor, incidents, events)

        missing, waiting = self._add_findings(rows, model, start, end)
        incidents = [
            i for i in incidents if i["model"] == model and _overlap(_span(i), (start, end))
        ]
        later = (
            e.time
            for e in events
            if e.action == history.DISABLE and e.model == model and e.time > end
        )
        last = min(end + _AFTERMATH_S, next(later, math.inf))
        events = [e for e in events if e.model in (None, model) and start <= e.time < last]
        answered = {answer["node"] for answer in answers.given} - {node["node"] for node in missing}
        unanswered = {
            event.node: {"node": event.node, "state": LOST, "why": "it is no longer in the fleet"}
            for event in events
            if event.node and event.node not in answered
        } | {node["node"]: node for node in (*answers.missing, *missing)}
        gaps = rows.reads.settle() | {"unanswered": len(unanswered), "waiting": waiting}
        return {
            "format": records.FORMAT_VERSION,
            "deployment": self.deployment,
            "model": model,
            "class": name,
            "written": self.clocks.wall(),
            "start": start,
            "end": None if end == math.inf else end,
            "timeline": _timeline(events, rows),
            "readers": rows.reads.readers(),
            "victims": rows.reads.victims(),
            **victims.verdict(gaps),
            "exposed": rows.reads.exposed(),
            "incidents": incidents,
            "findings": rows.findings(),
            "finding_count": rows.count,
            "findings_waiting": waiting,
            "answered": sorted(answered),
            "unanswered": list(unanswered.values()),
        }

    def _add_findings(
        self, rows: Rows, model: str, start: float, end: float
    ) -> tuple[list[dict[str, str]], int]:
        """Returns the nodes that did not answer, and how many findings others have yet to store."""
        question = {"limit": _FINDINGS_AT_ONCE, "model": model, "since": start, "whole": True}
        question["until"] = None if end == math.inf else end
        waiting = 0
        missing: list[dict[str, str]] = []
        cursors: dict[str, int] | None = None
        while cursors != {}:
            answers = self.lists.ask(question | {"before": cursors})
            findings = tagged(answers, "findings")
            for first in giving_way(range(0, len(findings), _ADDED_AT_ONCE)):
                rows.add(findings[first : first + _ADDED_AT_ONCE])
            waiting += sum(answer.get("waiting", 0) for answer in answers.given)
            missing += answers.missing
            cursors = {a["node_id"]: after for a in answers.given if (after := _next(a))}
        return missing, waiting


def _next(answer: Message) -> int | None:
    """An older agent pages by count alone."""
    found = answer["findings"]
    by_count = found[-1]["sequence"] if len(found) == _FINDINGS_AT_ONCE else None
    after: int | None = answer.get("next", by_count)
    return after


def _span(incident: Message) -> Span:
    return incident["opened"], math.inf if incident["closed"] is None else incident["closed"]


def _overlap(one: Span, other: Span) -> bool:
    return one[0] <= other[1] and other[0] <= one[1]


def _choose(
    anchor: Message | None, incidents: list[Message], events: list[Event]
) -> tuple[str, str, Span]:
    """Nodes number their incidents separately, so those that overlap in time count as one."""
    spans = [(incident["model"], incident["class"], _span(incident)) for incident in incidents]
    for at, event in enumerate(events):
        if event.action == history.DISABLE and event.model:
            ends = (
                e.time for e in events[at:] if (e.action, e.model) == (history.ENABLE, event.model)
            )
            spans.append((event.model, "outage", (event.time, next(ends, math.inf))))
    grave = (LEAK, "outage")
    if anchor:
        model, name, span = anchor["model"], anchor["class"], _span(anchor)
    elif spans:
        model, name, span = max(spans, key=lambda found: (found[1] in grave, found[2][0]))
    else:
        raise NothingToReportError("there has been no incident to report")
    related = [s for s in spans if s[0] == model and (s[1] == name or {s[1], name} <= {*grave})]
    while joining := [s for s in related if _overlap(s[2], span)]:
        related = [s for s in related if s not in joining]
        starts, stops = zip(span, *(s[2] for s in joining), strict=True)
        span = (min(starts), max(stops))
        name = LEAK if any(s[1] == LEAK for s in joining) else name
    return model, name, span


def _timeline(events: list[Event], rows: Rows) -> list[Message]:
    seen = [
        Event(
            found["time"],
            "finding",
            found["model"],
            node,
            found["engine"] or "kvwatch",
            f"{kind}: {found['detail']}",
        )
        for (node, kind), found in rows.firsts.items()
    ]
    return [dataclasses.asdict(e) for e in sorted([*seen, *events], key=lambda event: event.time)]
