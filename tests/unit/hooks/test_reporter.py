import shutil
import time
from types import SimpleNamespace

import pytest

from kvwatch.core.control import Mode
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.reports import Check, EngineReport, Handoff
from kvwatch.engine_hooks.runtime import reporter as reporting
from kvwatch.engine_hooks.runtime.hooks import HANDLED, Instead
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import plugin
from kvwatch.engines import hook_files
from tests.unit.hooks.handoffs import spooled
from tests.unit.samples import MODEL, Clock, facts


def test_reporting_touches_no_disk_until_the_writer_runs(reporter, folder):
    reporter.report(Kind.UNWRITTEN_PAGES, "short", blocked=True)
    assert not any(folder.spool.iterdir())

    reporter.flush()

    (finding,) = (hook_files.read(path, Finding) for path in folder.spool.iterdir())
    assert (finding.kind, finding.model, finding.blocked) == (Kind.UNWRITTEN_PAGES, MODEL, True)
    assert (finding.build, finding.mode) == ("sglang 1.0.1", Mode.ENFORCE)


def test_the_agent_reads_the_report_that_a_rank_writes(reporter, folder):
    reporter.count_handoff(Handoff.VERIFIED, {Check.LENGTH: "verified"})

    reporter.flush()

    report = hook_files.read(folder.report("node-1:30001", 0), EngineReport)
    assert (report.facts, report.counters) == (facts(), reporter.counters())


def test_findings_wait_in_memory_while_the_folder_is_unusable(reporter, folder):
    shutil.rmtree(folder.root)
    folder.root.write_text("in the way")
    reporter.report(Kind.UNWRITTEN_PAGES, "short")
    reporter.flush()
    reporter.flush()
    folder.root.unlink()

    assert [f["kind"] for f in spooled(reporter, folder)] == ["unwritten_pages", "blind"]


def test_a_full_spool_keeps_the_first_findings_and_counts_the_rest(reporter, folder, monkeypatch):
    monkeypatch.setattr(reporting, "MAX_SPOOLED_FINDINGS", 2)
    monkeypatch.setattr(reporting, "MAX_WAITING_FINDINGS", 3)
    for number in range(5):
        reporter.report(Kind.UNWRITTEN_PAGES, str(number))

    details = []
    for _ in range(3):
        details += [finding["detail"] for finding in spooled(reporter, folder)]
        shutil.rmtree(folder.spool)

    assert details == ["0", "1", "2", "2 findings were lost"]


def test_a_failing_hook_is_reported_once_in_a_while_and_never_quoted(reporter, folder, clock):
    for _ in range(3):
        reporter.hook_failed("gate", ValueError("a customer's prompt"))
    clock.now += 601
    reporter.hook_failed("gate", ValueError("a customer's prompt"))

    details = [finding["detail"] for finding in spooled(reporter, folder)]
    assert details == ["hook gate failed with ValueError"] * 2
    assert reporter.counters().hook_errors == {"gate": 4}


def fail(*_, **__):
    raise RuntimeError("boom")


def test_no_error_of_a_hook_reaches_the_engine(guard):
    errors = []

    assert guard(errors.append, fail, fail)(lambda x, original: x + original, 1, original=2) == 3
    assert guard(fail, fail, fail)(lambda: "served") == "served"
    assert len(errors) == 2


def test_a_hook_that_raises_is_named_and_leaves_the_engines_call_alone(
    reporter, folder, monkeypatch
):
    monkeypatch.setattr(reporter, "start", lambda: None)
    rank = plugin.build(Settings(folder), reporter)
    rank.dispatcher.add(SimpleNamespace(before_idle=fail, after_idle=fail))

    wrapper = rank.dispatcher.wrapper("idle")

    assert wrapper(lambda word: word * 2, "so") == "soso"
    (finding,) = spooled(reporter, folder)
    assert (finding["kind"], finding["detail"].split()[:3]) == ("blind", ["hook", "idle", "failed"])


def test_the_engines_own_error_passes_through(guard):
    with pytest.raises(RuntimeError, match="boom"):
        guard(pytest.fail, None, None)(fail)


def test_a_hook_can_replace_the_arguments_or_the_whole_call(guard):
    assert guard(pytest.fail, lambda **_: Instead(lambda f: f(2)), None)(lambda x: x, x=1) == 2
    assert guard(pytest.fail, lambda: HANDLED, None)(fail) is None


@pytest.mark.parametrize(
    ("step_s", "details"),
    [
        (3600, ["the engine's clock jumped forward"]),
        (-3600, ["the engine's clock jumped back"]),
        (5, []),
    ],
)
def test_a_jump_of_the_wall_clock_is_blind_and_a_small_step_is_not(
    folder, monkeypatch, step_s, details
):
    wall = Clock()
    monkeypatch.setattr(time, "time", wall)
    reporter = reporting.Reporter(folder, Mode.ENFORCE)

    wall.now += step_s
    reporter.watch_clock()

    assert [finding["detail"] for finding in spooled(reporter, folder)] == details
