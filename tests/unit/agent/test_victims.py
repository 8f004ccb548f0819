"""Whose pages were read: in the report, its CSV, and wherever a finding is shown."""

import csv
import dataclasses
import io
import json
import random
import sys
import tracemalloc
import zlib

import httpx
import pytest

from kvwatch.agent.status import findings, incident_report, markdown
from kvwatch.agent.storage.database import EVIDENCE_FINDINGS
from kvwatch.canary import keys
from kvwatch.cli import victims_csv
from kvwatch.cli.agent_client import AgentClient
from kvwatch.core import probe_tokens, records
from kvwatch.core.findings import Exposure, Kind, Victim
from tests.unit.agent.fleet import Fleet
from tests.unit.agent.node import disk_error, latched, rank, spool, status_page, stored
from tests.unit.agent.test_evidence import report as report_of
from tests.unit.samples import MODEL, finding

KEY = b"k" * 32
NOW = 1_798_000_000


@pytest.fixture(autouse=True)
def _commands_reach_the_agent(api, monkeypatch):
    def send(_client, method, path, _timeout_s=None, **options):
        answer = api.request(method, path, **options)
        return httpx.Response(answer.status_code, content=answer.content)

    monkeypatch.setattr(AgentClient, "_send", send)


@pytest.fixture
def report(agent, folder):
    def report(*found):
        keys.share(folder, KEY)
        for each in found:
            agent.intake.report_anyway(each)
        return report_of(agent, None, None)

    return report


def read(reader, *victims, unnamed=0, partial=False, **changes):
    exposure = Exposure(tuple(Victim(*victim) for victim in victims), unnamed, partial)
    return finding(**{"request_id": reader, "exposure": exposure, "time": NOW} | changes)


def crowd(seed, count=2000):
    ids = random.Random(seed)
    return [(ids.randbytes(16).hex(), 16, ids.randbytes(8).hex()) for _ in range(count)]


def probe(key=KEY, model=MODEL, at=NOW):
    return probe_tokens.sign(key, model, probe_tokens.digest([1]), at)


def listed(report, *names):
    return [tuple(victim[name] for name in ("request_id", *names)) for victim in report["victims"]]


def gaps(report):
    assert report["victims_complete"] == (not report["victim_gaps"])
    return {gap["code"]: gap["count"] for gap in report["victim_gaps"]}


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_tokens_add_up_over_readers_and_not_over_ranks(report):
    found = report(
        read("x", ("a", 64, "acme"), ("b", 16), rank=0, tenant="evil", previous_owner="b"),
        read("x", ("a", 48, "acme"), ("b", 16), rank=1, tenant="evil"),
        read("x", ("b", 16), role="prefill"),
        read("y", ("a", 8, "acme"), ("c", 4), blocked=True, time=NOW + 1),
    )

    assert listed(found, "tenant", "tokens", "outcome") == [
        ("a", "acme", 72, "served"),
        ("b", None, 16, "served"),
        ("c", None, 4, "blocked"),
    ]
    assert [(r["request_id"], r["tenant"]) for r in found["readers"]] == [
        ("x", "evil"),
        ("y", None),
    ]
    assert found["exposed"][0] == {"request_id": "a", "read_by": ["x", "y"], "served": True}
    assert gaps(found) == {}
    text = markdown.markdown(found)
    assert "| `a` | `acme` | 72 | `x` of `evil` (**served**), `y` (blocked) |" in text
    assert "victims is complete" in text


def test_tenants_that_chose_the_same_id_stay_apart(report):
    found = report(
        read("r", ("1", 4, "acme"), ("1", 2, "bolt"), ("1", 1, "bolt"), tenant="one"),
        read("r", ("1", 4, "acme"), tenant="two"),
    )

    assert listed(found, "tenant", "tokens") == [("1", "acme", 8), ("1", "bolt", 3)]
    assert {reader["tenant"] for reader in found["readers"]} == {"one", "two"}


def test_a_reader_without_a_tenant_is_not_taken_for_a_much_earlier_one(report):
    earlier = read("1", ("a", 4), tenant="acme", blocked=True)

    found = report(earlier, read("1", ("b", 4), blocked=False, time=NOW + 5000))

    assert [(r["tenant"], r["served"]) for r in found["readers"]] == [("acme", False), (None, True)]


def test_a_bare_previous_owner_is_listed_once_and_without_tokens(report):
    found = report(
        read("x", ("a", 4, "acme")),
        read("x", exposure=None, previous_owner="a"),
        read(None, exposure=None, previous_owner="b"),
    )

    assert listed(found, "tokens") == [("a", 4), ("b", None)]
    assert "| unknown | an unknown request" in markdown.markdown(found)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (read("x", unnamed=5), {"unnamed_tokens": 5}),
        (read("x", partial=True), {"partial": 1}),
        (read("x", exposure=None, rank=1), {"no_exposure": 1}),
        (read("decode's id", exposure=None, role="decode"), {"no_exposure": 1}),
        (read("y", exposure=None, kind=Kind.MEDIA_COLLISION), {"no_exposure": 1}),
        (read("y", exposure=None, kind=Kind.CHECKSUM_MISMATCH, blocked=False), {"no_exposure": 1}),
        (read("y", exposure=None, kind=Kind.MISPAIRED_REQUEST, blocked=False), {"no_exposure": 1}),
        (read(None, exposure=None, kind=Kind.CANARY_LEAK), {"canary": 1}),
        (read(None, exposure=None, kind=Kind.BLIND), {"blind": 1}),
        (read("y", ("b", 1), kind=Kind.MISPAIRED_REQUEST), {"partial": 1}),
    ],
)
def test_one_finding_that_was_not_seen_whole_makes_the_list_incomplete(report, other, expected):
    found = report(read("x", ("a", 4)), other, dataclasses.replace(other, id="again"))

    per_finding = {"canary", "blind"}
    assert gaps(found) == {code: n * (1 + (code in per_finding)) for code, n in expected.items()}
    text = markdown.markdown(found)
    assert "victims is incomplete" in text
    assert found["victim_gaps"][0]["why"] in text


def test_silent_nodes_and_waiting_findings_make_it_incomplete(report, agent, folder, monkeypatch):
    def ask(*question, ask=agent.fleet.ask):
        answers = ask(*question)
        answers.missing.append({"node": "far", "state": "lost", "why": "its agent is lost"})
        return answers

    monkeypatch.setattr(agent.fleet, "ask", ask)
    spool(folder, read("y"))
    agent.backlog.look()

    assert gaps(report(read("x", ("a", 4)))) == {"unanswered": 1, "waiting": 1}


def test_probes_are_set_apart_as_readers_and_as_victims(report):
    reader, planted = probe(), probe(at=NOW - 86_400)

    found = report(
        read(reader, ("a", 4), ("b", 4)),
        read("x", ("b", 2), (planted, 9), ("canary", 1)),
        read("y", kind=Kind.CANARY_LEAK, exposure=None, previous_owner="canary", time=NOW + 1),
    )

    assert listed(found, "is_probe", "outcome") == [
        ("a", False, "probe_only"),
        ("b", False, "served"),
        ("canary", False, "served"),
        (planted, True, "served"),
        ("canary", True, "served"),
    ]
    customers, probes = markdown.markdown(found).split("## kvwatch's probes that read")
    assert "were about to: 2, 2 served" in customers
    assert "read only by kvwatch's probes" in customers
    assert (planted in customers, planted in probes) == (False, True)


@pytest.mark.parametrize(
    "imitation",
    [
        "canary",
        probe_tokens.PREFIX + "1",
        probe(key=b"a guess"),
        probe(model="another"),
        probe(at=NOW - probe_tokens.VALID_FOR_S - 1),
        probe() + "_0",
    ],
    ids=["word", "prefix", "key", "model", "expired", "suffix"],
)
def test_a_client_cannot_pass_for_a_probe(report, imitation):
    found = report(read(imitation, ("a", 4)))

    assert (found["readers"][0]["is_probe"], listed(found, "outcome")) == (False, [("a", "served")])


def test_the_csv_has_a_row_for_each_victim_and_reader_and_no_formula(report, kvwatch):
    report(
        read("x", ("=1+1", 4, " @sum"), tenant="a,\r=b", unnamed=3),
        read("y", ("=1+1", 2, " @sum"), blocked=True),
    )

    code, out, err = kvwatch("report", "--csv")

    first, second = rows(out)
    assert list(first.values()) == [
        *("'=1+1", "' @sum", "no", "4", "x", "a,\ufffd=b", "no", "served"),
        *("2026-12-23T04:26:40+00:00", MODEL, "no", "unnamed_tokens"),
    ]
    assert (code, second["tokens"], second["outcome"]) == (0, "2", "blocked")
    assert "incomplete" in err
    assert kvwatch("report", "--csv", "--json")[0] == 2


def test_the_csv_is_utf8_in_any_locale(report, monkeypatch):
    found = report(read("x", ("a", 4, "東京")))
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))

    victims_csv.show(found)

    out.flush()
    (row,) = rows(out.buffer.getvalue().decode())
    assert (row["victim_tenant"], row["list_complete"]) == ("東京", "yes")


def test_a_csv_without_victims_still_says_that_it_is_incomplete(agent, kvwatch):
    agent.switch.disable(MODEL, "me", "a researcher's report")

    (row,) = rows(kvwatch("report", "--csv")[1])

    assert list(filter(None, row.values())) == [MODEL, "no", "no_leak_finding"]


def test_an_older_agents_report_is_shown_and_called_incomplete(report, kvwatch, monkeypatch):
    old = {k: v for k, v in report(read("x", ("a", 4))).items() if not k.startswith("victim")}
    old["readers"] = [{"request_id": "x", "time": 1, "node": "n", "kind": "k", "served": True}]
    monkeypatch.setattr(AgentClient, "read", lambda *_, **__: old)

    assert "| `a` |  | unknown | `x` (**served**) |" in kvwatch("report")[1]
    assert gaps(json.loads(kvwatch("report", "--json")[1])) == {"older_agent": 1}
    (row,) = rows(kvwatch("report", "--csv")[1])
    assert (row["victim_request_id"], row["list_gaps"]) == ("a", "older_agent")


def test_an_older_node_is_paged_by_count_and_its_findings_lack_the_keys(report, agent, monkeypatch):
    def as_of_old(_lists, question, answer=agent.lists.answer_findings):
        found = answer(question | {"whole": False})["findings"]
        return {"findings": [{k: f[k] for k in f.keys() - {"tenant", "exposure"}} for f in found]}

    monkeypatch.setattr(incident_report, "_FINDINGS_AT_ONCE", 3)
    monkeypatch.setattr(findings.FindingLists, "answer_findings", as_of_old)

    found = report(*(read(f"r{n}", previous_owner=f"o{n}") for n in range(7)))

    assert (len(found["victims"]), gaps(found)) == (7, {"no_exposure": 7})


def test_large_findings_reach_a_report_whole_in_answers_that_fit_etcd(tmp_path):
    with Fleet(tmp_path) as fleet:
        near, far = (node.agent for node in fleet.nodes[:2])
        sizes = []

        def measured(question, answer=far.answerers["findings"]):
            given = answer(question)
            sizes.append(len(zlib.compress(json.dumps(given).encode())))
            return given

        far.answerers["findings"] = measured
        for n in range(25):
            far.intake.report(read(f"r{n}", *crowd(n), time=fleet.clock()))

        found = report_of(near, None, None)
        # As an older agent asks, which takes a short page for the last.
        listing = measured({"limit": 1000})["findings"]

    assert (len(found["victims"]), found["finding_count"], gaps(found)) == (50_000, 25, {})
    assert max(sizes) < 750_000
    assert [f["exposure"]["victim_count"] for f in listing] == [2000] * 25
    assert len(json.dumps(found["findings"])) < 50_000


def test_large_findings_that_the_disk_refuses_are_listed_or_counted(report, agent, monkeypatch):
    report(read("first", ("a", 1)))
    monkeypatch.setattr(agent.db, "add", disk_error)
    monkeypatch.setattr(findings, "_PAGE_BYTES", 25_000)

    found = report(*(read(f"r{n}", *crowd(n, 100)) for n in range(5)))

    assert (len(found["victims"]), gaps(found)) == (201, {"waiting": 3})


def test_large_findings_stay_out_of_lists_pages_and_spans(agent, api, pages, record_spans, caplog):
    spans = record_spans()
    for n in range(20):
        agent.intake.report(read(f"r{n}", *crowd(n), tenant="the-tenant"))
    agent.sender.step(leaks=True)

    tracemalloc.start()
    agent.lists.own_findings(1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 3_000_000
    assert len(api.get("/v1/findings").content) < 300_000
    assert max(len(api.get(path).content) for path in ("/", "/v1/status")) < 50_000
    outside = repr([vars(pages), [span.attributes for span in spans()], caplog.text])
    assert "'victim_count': 2000" in outside
    assert not any(name in outside for name in ("the-tenant", crowd(0)[0][0]))


@pytest.mark.parametrize(
    "exposure",
    [
        "text",
        {},
        {"victims": 3},
        {"victims": [{"request_id": None, "tokens": 1}]},
        {"victims": [{"request_id": "a", "tokens": -1}]},
        {"victims": [], "unnamed_tokens": "9" * 30},
    ],
)
def test_a_finding_with_a_malformed_exposure_still_latches(agent, folder, report, exposure):
    rank(folder)
    agent.monitor.step()
    fields = json.loads(records.encode(read("x"))) | {"exposure": exposure, "tenant": [1]}
    (folder.spool / "1.json").write_text(json.dumps(fields))

    agent.take_findings()

    assert (latched(folder), gaps(report())) == ({MODEL}, {"no_exposure": 1})


def test_a_finding_is_shown_with_its_tenant_and_victims_as_text(agent, folder, kvwatch):
    spool(folder, read("x", ("<i>", 1200, "<u>"), tenant="<b>[red]\x1b", unnamed=7, partial=True))
    agent.take_findings()

    page, table = status_page(agent).render(), kvwatch("findings")[1]

    assert "1 request, 1,200 tokens; 7 tokens of unknown owners; there may be more" in page
    assert "<code>&lt;i&gt;</code> of <code>&lt;u&gt;</code>" in page
    assert "&lt;b&gt;[red]" in page
    assert "<b>[red]\ufffd" in table
    assert "Victims: 1 request" in table


def test_retention_takes_the_victims_with_their_finding(start):
    agent = start(retention={"findings": 100, "days": 1})
    for _ in range(EVIDENCE_FINDINGS + 105):
        agent.intake.report(read("x", ("a", 1), kind=Kind.MISPAIRED_REQUEST))

    agent.prune()

    assert len(stored(agent)) == EVIDENCE_FINDINGS + 100
    assert agent.db.records("victims").keys() == {found["id"] for found in stored(agent)}
