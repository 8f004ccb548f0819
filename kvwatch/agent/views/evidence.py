"""Lists findings: this node's, stored or not, and the whole fleet's."""

from typing import TYPE_CHECKING

from kvwatch.agent.fleet.base import Answers, Message
from kvwatch.agent.storage import store

if TYPE_CHECKING:
    from kvwatch.agent.service import Agent

ASK_S = 5.0


class Evidence:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent

    def answer_findings(self, question: Message) -> Message:
        agent, cursors = self._agent, question.get("before")
        if cursors is not None and agent.node.id not in cursors:
            return {"findings": []}
        filters = {name: question.get(name) for name in ("kind", "model", "since", "until")}
        before = cursors[agent.node.id] if cursors else None
        limit, held = question["limit"], agent.intake.held()
        unread = len(agent.backlog) - sum(len(entry.files) for entry in held)
        return {
            "findings": self.own_findings(limit, before, **filters),
            # Of any model. They are not stored yet, and no page lists them.
            "waiting": 0 if before else max(0, unread) + max(0, len(held) - max(0, limit - 2)),
        }

    def own_findings(
        self,
        limit: int,
        before: int | None = None,
        kind: str | None = None,
        model: str | None = None,
        since: float | None = None,
        until: float | None = None,
    ) -> list[Message]:
        """Newest first. Those that the disk has not taken lead the first page, and have no numbers.

        They leave room for two stored ones, so that a full page always ends in a sequence.
        """
        held = [] if before else self._agent.intake.held()
        stored = self._agent.store.findings(limit, before, kind, model, since, until)
        ids = {found["id"] for found in stored}
        unstored = [
            store.describe(found, entry.decision) | {"sequence": None, "incident": None}
            for entry in reversed(held)
            if (found := entry.finding).id not in ids
            and kind in (None, found.kind.value)
            and model in (None, found.model)
            and (since is None or found.time >= since)
            and (until is None or found.time <= until)
        ]
        return (unstored[: max(0, limit - 2)] + stored)[:limit]

    def findings(self, limit: int, **filters: object) -> Message:
        answers = self._agent.fleet.ask("findings", {"limit": limit + 1, **filters}, ASK_S)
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
