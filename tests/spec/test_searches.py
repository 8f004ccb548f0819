"""Spin finds what each case says, and anything less than a whole search is an error."""

import dataclasses
from pathlib import Path

import pytest

from kvwatch.detectors.ledger import seals, unacknowledged
from spec import __main__ as command
from spec import fleet as fleet_cases
from spec.handoff import SWEEP_EVERY_STEPS, WATCH_S
from spec.report import Report
from spec.spin import SpinError
from spec.verdicts import judge

_PAGE = Path(__file__).parents[2] / "docs" / "evidence" / "models.md"
# No case has these, so their searches are not remembered.
_LARGE = {**fleet_cases.DEFAULTS, "nodes": 3, "hits": 3, "enables": 3}


@pytest.mark.parametrize("model", ["handoff", "fleet"])
def test_every_verdict_is_as_expected_and_every_event_is_reached(request, capsys, model):
    report = request.getfixturevalue(model)
    with capsys.disabled():
        print(f"\n{report.table()}")

    assert report.problems == []
    assert report.table() in _PAGE.read_text(), f"copy the table into {_PAGE}"


def test_the_bound_is_proved_for_the_period_that_the_code_has():
    assert SWEEP_EVERY_STEPS == seals.SWEEP_EVERY_STEPS


def test_the_watch_lasts_as_long_as_in_the_code():
    assert WATCH_S == unacknowledged.WATCH_S


def test_a_simulation_follows_its_script_to_the_states_that_the_verifier_saw(handoff):
    trace = max(handoff.counterexamples, key=lambda trace: len(trace.events))

    again = handoff.model.simulate({**trace.settings, "claims": 0}, 1, 20_000, trace.events)

    assert again.events[: len(trace.events)] == trace.events


def test_a_search_that_meets_its_depth_limit_gives_no_verdict(fleet):
    with pytest.raises(SpinError, match="not exhaustive: depth too small"):
        fleet.model.search(_LARGE, max_depth=18)


def test_a_search_that_runs_out_of_memory_gives_no_verdict(fleet):
    with pytest.raises(SpinError, match="not exhaustive: MEMLIM"):
        fleet.model.search(_LARGE, max_megabytes=24)


def test_the_command_exits_1_on_an_unexpected_verdict(fleet, monkeypatch, capsys):
    sound, weakened = fleet_cases.CASES[0], fleet_cases.CASES[3]
    wrong = judge(fleet.model, dataclasses.replace(weakened, verdict=sound.verdict))
    monkeypatch.setattr("sys.argv", ["spec", "--model", "fleet"])
    statuses = []

    for report in (fleet, Report(fleet.model, [wrong])):
        monkeypatch.setattr(Report, "of", lambda *_, report=report: report)
        statuses.append(command.main())

    assert statuses == [0, 1]
    out, err = capsys.readouterr()
    assert "UNEXPECTED" in out
    assert "LATCHED|AGREED|GROWING fails: " in err
