"""Many models, many readers and long reports: the work is counted, and not timed."""

import asyncio
import json
import pathlib
import threading
import tracemalloc

import anyio.to_thread
import httpx

from kvwatch.agent.actions.base import Action, Outcome
from kvwatch.agent.actions.runner import ATTEMPTS_AT_ONCE
from kvwatch.agent.alerting.outbox import Outbox
from kvwatch.agent.api import auth, bulk
from kvwatch.agent.model.policy import Decision, Response
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.status import incident_report, markdown
from kvwatch.agent.status.metrics.collector import AgentCollector
from kvwatch.agent.status.report_rows import Rows
from kvwatch.core.control import Mode
from tests.unit.agent.fleet import Fleet
from tests.unit.agent.node import force, latched, spool
from tests.unit.agent.test_backlog import calls
from tests.unit.samples import MODEL, finding

MODELS = 60


def leak_everywhere(agent):
    spool(agent.folder, *(finding(model=f"model-{number}") for number in range(MODELS)))
    agent.take_findings()


class Outside(Action):
    def __init__(self, agent):
        super().__init__("outside", agent.node)
        self.taken_out = []

    def disable(self, state):
        self.taken_out.append(state.name)
        return Outcome("done")

    def dry_run(self, model, drill):
        return Outcome("done")


def test_scrapes_share_their_work_and_a_disable_passes_them(agent, bearer, folder, monkeypatch):
    begun, go_on, collect = [], threading.Event(), AgentCollector.collect

    def slowly(collector):
        begun.append(collector)
        go_on.wait(30)
        return collect(collector)

    async def crowd(client):
        scrapes = [asyncio.ensure_future(client.get("/metrics")) for _ in range(60)]
        while not begun:
            await asyncio.sleep(0)
        disable = client.post("/v1/models/m/disable", json={"reason": "a"}, headers=bearer())
        assert (await asyncio.wait_for(disable, 20)).status_code == 200
        late = asyncio.ensure_future(client.get("/metrics"))
        go_on.set()
        return await asyncio.gather(*scrapes, late)

    transport = httpx.ASGITransport(agent.api())
    monkeypatch.setattr(AgentCollector, "collect", slowly)
    answers = asyncio.run(
        crowd(httpx.AsyncClient(transport=transport, base_url="http://localhost"))
    )

    assert {answer.status_code for answer in answers} == {200}
    assert 'kvwatch_model_disabled{model="m"} 1.0' in answers[-1].text
    assert (len(begun) <= 3, latched(folder)) == (True, {"m"})


def test_a_disable_encodes_only_its_own_model(agent, monkeypatch):
    leak_everywhere(agent)
    dumps, looks = (
        calls(monkeypatch, ModelState, "model_dump"),
        calls(monkeypatch, ModelState, "holding"),
    )

    agent.switch.disable(MODEL, "me", "a reason")

    assert {call[0].name for call in dumps + looks} == {MODEL}
    assert agent.db.state() == agent.switch.state


def test_sending_a_page_looks_at_no_other(agent, pages, monkeypatch):
    leak_everywhere(agent)
    looks = calls(monkeypatch, Outbox, "_delivery")

    agent.sender.step(leaks=True)

    assert len(pages.events) == len(looks) == MODELS


def test_attempts_share_a_few_threads_and_the_newest_latch_goes_first(agent):
    outside, threads = Outside(agent), []
    agent.actions.actions, agent.actions.spawn = lambda: [outside], threads.append
    leak_everywhere(agent)
    agent.actions.step()
    agent.switch.disable(MODEL, "me", "a reason")
    agent.actions.step()

    assert len(threads) == ATTEMPTS_AT_ONCE
    threads[0]()
    assert (outside.taken_out[0], len(outside.taken_out)) == (MODEL, MODELS + 1)


def test_an_attempt_that_an_enable_has_overtaken_is_not_made(agent):
    outside, threads = Outside(agent), []
    agent.actions.actions, agent.actions.spawn = lambda: [outside], threads.append
    agent.switch.disable(MODEL, "me", "a reason")
    agent.actions.step()
    force(agent)

    threads[0]()

    assert outside.taken_out == []


def store_leaks(agent, times, **changes):
    decision = Decision(Mode.OBSERVE, Response.PAGE, Response.DISABLE)
    with agent.db.transaction():
        for at in times:
            leak = finding(time=at, request_id=f"r{at}", previous_owner=f"o{at // 2}", **changes)
            agent.db.add(leak, decision, 0)


def test_a_long_report_lists_the_earliest_findings_and_every_request(agent, api, monkeypatch):
    monkeypatch.setattr(incident_report, "_FINDINGS_AT_ONCE", 7)
    store_leaks(agent, [*range(20, 40), *range(20), *range(40, 60)])

    report = api.get("/v1/report?findings=10").json()

    assert [found["time"] for found in report["findings"]] == list(range(10))
    assert (report["finding_count"], report["is_cut_short"]) == (60, True)
    assert [reader["request_id"] for reader in report["readers"]] == [f"r{n}" for n in range(60)]
    assert report["exposed"] == [
        {"request_id": f"o{n}", "read_by": [f"r{2 * n}", f"r{2 * n + 1}"], "served": True}
        for n in range(30)
    ]
    assert report["timeline"][0]["time"] == 0
    assert "- Findings: 60" in markdown.markdown(report)
    assert "report is incomplete" not in markdown.markdown(report)
    assert not list(agent.folder.private.glob(".report*"))


def test_a_report_is_never_whole_in_memory(agent, monkeypatch):
    monkeypatch.setattr(incident_report, "_FINDINGS_AT_ONCE", 10)
    store_leaks(agent, range(400), detail="long " * 2000)

    tracemalloc.start()
    with agent.reports.streamed(None, None, 400) as report:
        size = sum(map(len, bulk.json_pieces(report)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < size / 4


def test_a_reports_scratch_file_is_not_freed_on_the_servers_loop(agent, api, monkeypatch):
    store_leaks(agent, [1])
    threads = {}
    monkeypatch.setattr(Rows, "close", lambda _: threads.update(close=threading.get_ident()))
    monkeypatch.setattr(auth, "refusal", lambda _: threads.update(loop=threading.get_ident()))

    assert api.get("/v1/report").status_code == 200

    assert threads["close"] != threads["loop"]


def test_a_runbook_takes_no_thread_and_no_file(api, monkeypatch):
    opened = calls(monkeypatch, pathlib.Path, "open")
    threads = calls(monkeypatch, anyio.to_thread, "run_sync")

    assert api.get("/runbooks/leak").text.startswith("# `leak`")

    assert (opened, threads) == ([], [])


def test_a_report_says_that_findings_still_wait(agent, api, folder):
    agent.intake.report(finding())
    assert json.loads(api.get("/v1/report").content)["findings_waiting"] == 0
    spool(folder, finding(), finding())
    agent.backlog.look()

    report = api.get("/v1/report").json()

    assert report["findings_waiting"] == 2
    assert "incomplete: some findings are not stored yet" in markdown.markdown(report)


def test_a_fleet_spreads_the_newest_latch_first_and_takes_many_in_few_writes(tmp_path, monkeypatch):
    with Fleet(tmp_path) as fleet:
        fleet.run(1, 1)
        sender, taker = (node.agent for node in fleet.nodes[:2])
        leak_everywhere(sender)
        fleet.clock.now += 3600
        sender.switch.disable("newest", "me", "a reason")
        swaps = calls(monkeypatch, fleet.nodes[0].link, "swap")
        writes = calls(monkeypatch, taker.switch.file, "write")

        sender.fleet.publish()
        taker.fleet.follow()
        taker.fleet.take_heard(taker.answerers)

        assert (swaps[0][0].endswith("/newest"), len(swaps)) == (True, MODELS + 1)
        assert (len(latched(taker.folder)), len(writes)) == (MODELS + 1, 2)
        sender.fleet.publish()
        merges = calls(monkeypatch, ModelState, "merge")
        sender.fleet.publish()
        assert merges == []
