"""Reports, and what retention keeps for them."""

import json

from kvwatch.agent.status import markdown
from kvwatch.agent.storage.database import EVIDENCE_FINDINGS
from kvwatch.core.findings import Kind
from tests.unit.agent.node import force, latched, stored
from tests.unit.samples import MODEL, finding


def report(agent, model, number):
    with agent.reports.streamed(model, number, 1000) as streamed:
        return json.loads(json.dumps(streamed, default=list))


def test_a_report_holds_one_incident_and_the_latest_by_default(agent):
    for request in ("first", "second"):
        agent.clocks.wall.now += 1000
        agent.intake.report(
            finding(time=agent.clocks.wall(), request_id=request, previous_owner="owner")
        )
        agent.clocks.wall.now += 10
        force(agent)

    latest, first = report(agent, None, None), report(agent, MODEL, 1)

    assert [reader["request_id"] for reader in latest["readers"]] == ["second"]
    assert first["exposed"] == [{"request_id": "owner", "read_by": ["first"], "served": True}]
    assert [entry["action"] for entry in first["timeline"]] == ["finding", "disable", "enable"]
    assert first["end"] - first["start"] == 10


def test_a_clients_request_id_stays_text_in_the_markdown(agent):
    agent.intake.report(finding(request_id="`a` | <b>\n# [c](d)"))

    text = markdown.markdown(report(agent, None, None))

    assert "| `` `a` \\| <b>\ufffd# [c](d) `` |" in text


def test_retention_spares_the_latch_and_the_evidence(start, folder):
    agent = start(retention={"findings": 100, "days": 1})
    agent.intake.report(leak := finding(time=agent.clocks.wall()))
    for _ in range(EVIDENCE_FINDINGS + 105):
        agent.intake.report(finding(Kind.UNSAFE_RELEASE, time=agent.clocks.wall()))

    agent.prune()
    assert len(stored(agent)) == 1 + EVIDENCE_FINDINGS + 100

    agent.clocks.wall.now += 2 * 86_400
    agent.prune()
    assert (len(stored(agent)), stored(agent)[0]["id"]) == (1 + EVIDENCE_FINDINGS, leak.id)
    assert latched(folder) == {MODEL}
    assert agent.db.finding_counts()["unsafe_release"] == EVIDENCE_FINDINGS + 105
