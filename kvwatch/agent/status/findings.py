"""Lists findings: this node's, stored or not, and the whole fleet's."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from kvwatch.agent.fleet.base import Answers, Fleet, Message
from kvwatch.agent.intake.intake import Intake
from kvwatch.agent.model.node import Node
from kvwatch.agent.process.urgency import giving_way
from kvwatch.agent.storage import database
from kvwatch.agent.storage.backlog import Backlog
from kvwatch.agent.storage.database import ALL, Database, Filter

ASK_S = 5.0
# Bytes of JSON, as an answer must fit in a ConfigMap of 1 MiB: a report's page, and the victims
# in any other list.
_PAGE_BYTES, _VICTIM_BYTES = 1_000_000, 250_000


@dataclass(frozen=True)
class FindingLists:
    node: Node
    db: Database
    backlog: Backlog
    intake: Intake
    fleet: Fleet

    def answer_findings(self, question: Message) -> Message:
        """With `whole`, every finding has all its victims, and `next` says where to go on."""
        cursors = question.get("before")
        if cursors is not None and self.node.id not in cursors:
            return {"findings": []}
        only = Filter(*map(question.get, Filter._fields))
        before = cursors[self.node.id] if cursors else None
        limit, held = question["limit"], self.intake.held()
        unread = len(self.backlog) - sum(len(entry.files) for entry in held)
        # Of any model. They are not stored yet, and no page lists them.
        waiting = 0 if before else max(0, unread) + max(0, len(held) - max(0, limit - 2))
        if not question.get("whole"):
            return {"findings": self.own_findings(limit, before, only), "waiting": waiting}
        listed = self._without_victims(limit, before, only)
        page = list(self._whole(listed))
        rest = [found["sequence"] for found in listed[len(page) :]]
        after = listed[-1]["sequence"] if len(listed) == limit else None
        return {
            "findings": page,
            "waiting": waiting + rest.count(None),
            "next": next((sequence + 1 for sequence in rest if sequence), after),
        }

    def own_findings(
        self, limit: int, before: int | None = None, only: Filter = ALL
    ) -> list[Message]:
        """Newest first. Victims are named while there is room, and always counted."""
        listed, room = self._without_victims(limit, before, only), _VICTIM_BYTES
        for found in listed:
            for victim in giving_way(self._victims(found), 500):
                if (room := room - len(json.dumps(victim))) < 0:
                    return listed
                found["exposure"]["victims"].append(victim)
        return listed

    def _whole(self, listed: list[Message]) -> Iterator[Message]:
        """As many as fit in a page, and at least one."""
        size = 0
        for place, found in enumerate(giving_way(listed, 100)):
            if victims := self._victims(found):
                found["exposure"]["victims"] = victims
            if (size := size + len(json.dumps(found))) > _PAGE_BYTES and place:
                return
            yield found

    def _victims(self, found: Message) -> list[Message]:
        if not (found.get("exposure") and found["exposure"]["victim_count"]):
            return []
        # A finding is stored before it is released, so it is in one place or the other.
        for entry in self.intake.held() if found["sequence"] is None else ():
            if entry.finding.id == found["id"]:
                return database.victims_of(entry.finding)
        return self.db.victims(found["id"])

    def _without_victims(self, limit: int, before: int | None, only: Filter) -> list[Message]:
        """Those that the disk has not taken lead the first page, and have no numbers.

        They leave room for two stored ones, so that a full page always ends in a sequence.
        """
        held = [] if before else self.intake.held()
        stored, (kind, model, since, until) = self.db.findings(limit, before, only), only
        ids = {found["id"] for found in stored}
        unstored = [
            database.describe(found, entry.decision) | {"sequence": None, "incident": None}
            for entry in reversed(held)
            if (found := entry.finding).id not in ids
            and kind in (None, found.kind.value)
            and model in (None, found.model)
            and (since is None or found.time >= since)
            and (until is None or found.time <= until)
        ]
        return (unstored[: max(0, limit - 2)] + stored)[:limit]

    def ask(self, question: Message) -> Answers:
        return self.fleet.ask("findings", question, ASK_S, self.answer_findings)

    def findings(self, limit: int, **filters: object) -> Message:
        answers = self.ask({"limit": limit + 1, **filters})
        found = sorted(tagged(answers, "findings"), key=lambda f: f["time"], reverse=True)
        until = found[limit]["time"] if len(found) > limit else None
        return {
            "findings": found[:limit],
            "next": None,
            "until": until,
            "unanswered": answers.missing,
        }


def tagged(answers: Answers, name: str) -> list[Message]:
    """Sequence and incident numbers mean something only to the agent that gave them."""
    return [item | {"agent": answer["node"]} for answer in answers.given for item in answer[name]]
