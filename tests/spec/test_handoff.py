"""The hooks do what handoff.pml says."""

import dataclasses
import math
import os
import random

import pytest

from kvwatch.core.reports import Gauge
from kvwatch.detectors.device import digest
from kvwatch.detectors.handoff import receiver, sender
from kvwatch.detectors.handoff import rules as handoff_rules
from kvwatch.detectors.ledger import diagnosis, pool_ledger, seals, sending, unacknowledged
from kvwatch.engine_hooks.sglang import transports
from spec.handoff import DEFAULTS, SWEEP_EVERY_STEPS
from tests.spec.engines import KINDS, Engines
from tests.spec.replay import DriftError, replay
from tests.unit.hooks.handoffs import fakes_by_host

RUNS = int(os.environ.get("SIMULATIONS", "100"))
_STATEMENTS = 4000
_CHOICES = {
    "stubs": [False, False, True],
    "loses": [False] * 6 + ["FREED", "RELEASED"],
    "aborts": ["AT_ONCE", "ON_ACK", "OR_TIMEOUT", "OR_TIMEOUT"],
    "overtakes": [False, False, "WITHIN_GRACE", "BEYOND_GRACE"],
    "extent": ["WHOLE_PAGE"] * 4 + ["ONE_TOKEN", "FEW_WORDS"],
    "windows": ["ANY_TIME", "LANDED", "LANDED", "QUEUED|FILLING", "SETTLING|DECODING"],
    "expires": ["AFTER_WRITES", "AFTER_WRITES", "AFTER_WRITES", "WHENEVER"],
    "aligned": [False, False, True],
    "stalls": [False, True, True, True],
    "mode": ["ENFORCE", "ENFORCE", "OBSERVE"],
    "checksum": ["SAMPLED", "SAMPLED", "FULL", "FULL", "OFF"],
    "stamps": ["DIGEST", "DIGEST", "DIGEST", "COUNT", "NOTHING"],
    "every": [1, 2],
    "watches": [True, True, True, False],
    "tracks": [True, True, False],
}


@pytest.fixture(autouse=True)
def _no_engine(without_sglang):
    with fakes_by_host():
        yield


@pytest.fixture
def run(handoff, monkeypatch):
    """Replays a trace, and returns what became of the two requests."""

    def run(trace):
        monkeypatch.setattr(seals, "SWEEP_EVERY_STEPS", trace.settings["every"])
        engines = Engines(handoff.model.constants, trace.settings)
        replay(trace, engines)
        return engines.observe()

    return run


@pytest.fixture(scope="module")
def guarded(handoff):
    """Each unguarded leak, and the run that the same events make with the guards on."""
    model = handoff.model
    unguarded = (model.constants["OFF"], model.constants["CLEAN"])
    leaks = [
        trace
        for trace in handoff.counterexamples
        if (trace.settings["mode"], trace.settings["claims"]) == unguarded
    ]
    on = {"mode": "ENFORCE", "claims": 0}
    return [(t, model.simulate({**t.settings, **on}, 1, _STATEMENTS, t.events)) for t in leaks]


@pytest.fixture(scope="module")
def watched(handoff):
    """Each leak without the watch, and the run that the same events make with it."""
    model, on = handoff.model, {"watches": True, "claims": 0}
    leaks = [
        trace
        for trace in handoff.counterexamples
        if not trace.settings["watches"]
        and trace.settings["mode"] == model.constants["ENFORCE"]
        and trace.settings["stamps"] == model.constants["DIGEST"]
        and trace.settings["claims"] != model.constants["VACUOUS"]
        and trace.settings["every"] < SWEEP_EVERY_STEPS
    ]
    return [(t, model.simulate({**t.settings, **on}, 1, _STATEMENTS, t.events)) for t in leaks]


@pytest.fixture(scope="module")
def simulations(handoff):
    """Chance alone seldom comes to a race, so half begin as some counterexample does."""
    dice = random.Random(8)
    # The long one is mostly steps, and Spin 6.5.2 crashes on one length of script within its range.
    known = [t for t in handoff.counterexamples if t.settings["every"] < SWEEP_EVERY_STEPS]

    def simulate(seed):
        settings = {name: dice.choice(choices) for name, choices in _CHOICES.items()}
        script = ()
        if seed % 2:
            start = dice.choice(known)
            script = start.events[: dice.randint(len(start.events) // 2, len(start.events))]
            faults = ("stubs", "loses", "aborts", "overtakes", "windows", "aligned", "stalls")
            settings |= {name: start.settings[name] for name in faults}
        if settings["aligned"]:
            settings["extent"] = "WHOLE_PAGE"
        settings = {**DEFAULTS, **settings, "limit": 99}
        return handoff.model.simulate(settings, seed, _STATEMENTS, script)

    return [simulate(seed) for seed in range(1, RUNS + 1)]


def test_each_counterexample_ends_the_same_way_in_the_code(handoff, run):
    for trace in handoff.counterexamples:
        run(trace)


def test_what_leaks_unguarded_goes_as_the_guarded_model_says(handoff, guarded, run):
    constants, stopped = handoff.model.constants, {}
    for leak, same_events in guarded:
        assert any(outcome.leaks for outcome in run(leak))
        outcomes = run(same_events)
        if not any(outcome.leaks for outcome in outcomes):
            fault = "stub" if leak.settings["stubs"] else leak.settings["windows"]
            fault = "lost" if leak.settings["loses"] and not leak.settings["stubs"] else fault
            stopped.setdefault(fault, set()).update(*(o.found for o in outcomes if o.blocked))

    assert "unwritten_pages" in stopped["stub"]
    assert stopped["lost"] == {"foreign_page"}
    # The stray row may land too, and the gate then finds that first.
    at_the_gate = stopped[constants["HARMLESS"] | constants["LANDED"]]
    assert at_the_gate and at_the_gate <= {"checksum_mismatch", "request_mismatch"}
    assert stopped[constants["HARMLESS"] | constants["QUEUED"]] == {"late_write"}


def test_the_watch_stops_the_abort_races_that_leak_without_it(watched, run):
    assert watched
    for leak, same_events in watched:
        assert run(leak)[1].leaks
        victim = run(same_events)[1]
        assert (victim.leaks, victim.blocked, victim.found) == (0, True, {"late_write"})


def test_random_runs_agree_at_every_event(simulations, run):
    outcomes = [outcome for trace in simulations for outcome in run(trace)]

    assert set().union(*(outcome.found for outcome in outcomes)) == KINDS
    assert any(o.blocked and "late_write" in o.found for o in outcomes)
    assert any(o.leaks and not o.found for o in outcomes)
    assert any(o.stage == "ENDED" and not (o.leaks or o.found) for o in outcomes)


def test_the_bound_that_the_hooks_export_is_the_one_proved_and_is_reached(handoff):
    (worst,) = (t for t in handoff.counterexamples if t.settings["limit"] > SWEEP_EVERY_STEPS)
    engines = Engines(handoff.model.constants, worst.settings)
    bound = worst.settings["limit"] + 1

    replay(worst, engines)
    victim = engines.handoffs[1]
    engines.launch()
    engines.result(0, 0)

    assert engines.decode.reporter.gauges[Gauge.LATE_WRITE_DELAY_STEPS.value] == bound
    assert (victim.leaks, victim.stage) == (bound, "FAILED")


def _blind(*_arguments, **_named):
    return None


_sample = digest.Digester._sample


def _first_token_only(*arguments, **named):
    return dataclasses.replace(_sample(*arguments, **named), count=1, hop=0)


@pytest.mark.parametrize(
    ("owner", "name", "mutant"),
    [
        (handoff_rules, "STAMP_RULES", (handoff_rules.other_prompt,)),
        (handoff_rules, "other_bytes", _blind),
        (diagnosis.Diagnosis, "_judge_seals", _blind),
        (transports, "is_acknowledged", lambda _receiver: True),
        (receiver, "GRACE_S", 0),
        (pool_ledger, "GRACE_S", 0),
        (seals.Seals, "verified", _blind),
        (seals.Seals, "ending", lambda _seals, _state, pages: pages[:0]),
        (pool_ledger.PoolLedger, "abandoned", _blind),
        (unacknowledged.Unacknowledged, "verified", _blind),
        (unacknowledged.Unacknowledged, "after_pass", _blind),
        (unacknowledged, "WATCH_S", math.inf),
        (digest.Digester, "first_tokens", lambda _digester, pages: pages),
        (digest.Digester, "first_tokens", digest.Digester.seals),
        (digest.Digester, "_sample", _first_token_only),
        (sending.Sending, "check", _blind),
        (sender.HandoffSender, "releasing", _blind),
    ],
)
def test_the_replay_notices_a_change_in_the_code(
    handoff, guarded, watched, simulations, run, monkeypatch, owner, name, mutant
):
    monkeypatch.setattr(owner, name, mutant)
    traces = [*(trace for _, trace in watched + guarded), *handoff.counterexamples, *simulations]

    with pytest.raises(DriftError):
        for trace in traces:
            run(trace)
