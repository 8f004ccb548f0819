"""What is said of a model's protection, from its ranks' reports."""

import dataclasses
from xml.etree import ElementTree

import pytest

from kvwatch.core.control import Mode
from kvwatch.core.reports import RECENT_S, Check, Counters, RecentOutcomes
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engines import hook_files, protection
from kvwatch.preflight import junit, suite
from kvwatch.preflight.results import Deployment
from tests.unit.preflight.engines import BUSY, engine, hookless, report
from tests.unit.samples import MODEL, Clock, facts

P, D = "prefill", "decode"
HANDOFF = "short_handoff corrupt_handoff"
LEDGER = "foreign_page wrong_prefix late_write wrong_input"
SPECULATING = dict.fromkeys(["ownership", "seals", "inputs"], "speculative_decoding")


def rank(role=D, coverage=None, checks=None, mode=Mode.ENFORCE, is_old=False, **changes):
    counters = dataclasses.replace(BUSY, checks=BUSY.checks | (checks or {}))
    sound = report(role, **{"counters": counters} | changes)
    recent = None if is_old else sound.counters.checks
    return dataclasses.replace(
        sound, coverage=sound.coverage | (coverage or {}), mode=mode, recent=recent
    )


def judged(*ranks):
    return protection.of_models(hook_files.merge([], ranks))[MODEL]


def short_of_stopped(found):
    levels = {fault.value: cover.level.value for fault, cover in found.faults.items()}
    return {fault: level for fault, level in levels.items() if level != "stopped"}


def each(faults, level):
    return dict.fromkeys(faults.split(), level)


@pytest.mark.parametrize(
    ("prefill", "decode", "watch", "expected"),
    [
        ({}, {}, "watched", {}),
        ({}, {"is_old": True}, "watched", {}),
        ({}, {"coverage": {"tripwire": "no_tokenizer", "scrub": "unknown_pool"}}, "watched", {}),
        ({}, {"checks": {"length": {"verified": 1, "aborted": 9}}}, "watched", {}),
        (
            {},
            {"checks": {"checksum": {"no_kv_buffers": 9}, "state_checksum": {"verified": 9}}},
            "watched",
            {},
        ),
        ({}, {"coverage": SPECULATING}, "partly_watched", each(LEDGER, "unseen")),
        ({"coverage": SPECULATING}, {}, "partly_watched", each(LEDGER, "unseen")),
        (
            {"coverage": dict.fromkeys(["checksum", "seals"], "checksum_off")},
            {},
            "partly_watched",
            each("corrupt_handoff late_write", "unseen"),
        ),
        (
            {},
            {"coverage": {"state_ownership": "handoff_only"}},
            "partly_watched",
            {"foreign_page": "unseen"},
        ),
        (
            {},
            {"checks": {"state_checksum": {"unknown_state": 7}}},
            "partly_watched",
            {"corrupt_handoff": "unseen"},
        ),
        (
            {"checks": {c: {"beam_search": 7, "verified": 7} for c in ("ownership", "inputs")}},
            {},
            "partly_watched",
            each(LEDGER, "unseen"),
        ),
        (
            {},
            {"checks": {"inputs": {"pass_not_seen": 7, "verified": 7}}},
            "partly_watched",
            {"wrong_input": "unseen"},
        ),
        ({}, {"mode": Mode.OBSERVE}, "watched", each(f"{HANDOFF} {LEDGER}", "reported")),
        ({"mode": Mode.OBSERVE}, {}, "watched", each(LEDGER, "reported")),
        (
            {},
            {"coverage": {"handoff_blocking": "pipeline_parallelism"}},
            "watched",
            each(HANDOFF, "reported"),
        ),
        (
            {},
            {"coverage": dict.fromkeys(SPECULATING, "unsupported_parallelism"), "is_old": True},
            "partly_watched",
            each(HANDOFF, "reported") | each(LEDGER, "unseen"),
        ),
        ({}, {"counters": Counters()}, "unproven", each(f"{HANDOFF} {LEDGER}", "unproven")),
    ],
)
def test_each_fault_is_as_good_as_on_the_worst_engine(prefill, decode, watch, expected):
    found = judged(rank(P, **prefill), rank(D, **decode))

    assert (found.watch.value, short_of_stopped(found)) == (watch, expected)


@pytest.mark.parametrize(
    ("outcomes", "is_old", "level"),
    [
        ({"layout_differs": 3}, False, "unseen"),
        ({"layout_differs": 3}, True, "unseen"),
        ({"layout_differs": 1}, False, "unproven"),
        ({"verified": 180, "layout_differs": 20}, False, "unseen"),
        ({"verified": 196, "device_timeout": 4}, False, "stopped"),
        ({"verified": 1, "hook_error": 2}, False, "stopped"),
        ({"verified": 1, "mispaired_request": 50, "failed": 50}, False, "stopped"),
        ({"verified": 10**6, "layout_differs": 500}, True, "unproven"),
    ],
)
def test_a_check_counts_by_what_it_verified(outcomes, is_old, level):
    found = judged(rank(P), rank(D, checks={"checksum": outcomes}, is_old=is_old))

    assert found.faults[protection.Fault.CORRUPT_HANDOFF].level.value == level


def test_one_rank_that_skips_is_a_gap_and_one_that_is_idle_is_none():
    skipping = rank(rank=1, checks={"checksum": {"layout_differs": 9}})

    assert judged(rank(P), rank(), rank(rank=1, counters=Counters())).watch.value == "watched"
    assert judged(rank(P), rank(), skipping).faults[protection.Fault.CORRUPT_HANDOFF].why == (
        "the checksum check skips requests: layout_differs (on decode:1)"
    )


def test_a_single_node_has_no_handoff_to_miss_and_prefill_alone_proves_none():
    alone = judged(rank("unified", coverage=dict.fromkeys(["length", "checksum"], "no_handoff")))

    assert (alone.watch.value, " ".join(alone.faults)) == ("watched", LEDGER)
    assert short_of_stopped(judged(rank(P))) == each(HANDOFF, "unproven")


def test_the_canary_reports_only_bad_handoffs_and_makes_nothing_watched():
    engines = [(role, role, protection.of_engine(hookless(role))) for role in (P, D)]

    found = protection.of_model(engines, is_probed=True)

    assert short_of_stopped(found) == each(HANDOFF, "reported") | each(LEDGER, "unseen")
    assert (found.watch.value, len(found.missed)) == ("unwatched", 6)


@pytest.mark.parametrize(
    ("engines", "words"),
    [
        ([engine(P), engine(D)], "safe"),
        ([engine(P), hook_files.engine([rank(coverage=SPECULATING)])], "partly watched"),
        ([hookless(P), engine(D)], "partly watched"),
        ([hookless(P), hookless(D)], "unwatched"),
        ([hookless(P, pool=9000), hookless(D)], "unsafe"),
    ],
)
def test_preflight_says_safe_only_while_no_fault_goes_unseen(engines, words):
    results, models = suite.run(Deployment(engines=engines), {}), protection.of_models(engines)

    assert suite.in_words(suite.verdict(results, strict=False), models.values()) == words
    _, cases = ElementTree.fromstring(junit.render(results, strict=False, protections=models))
    unseen = [c for c in cases.iter("skipped") if c.get("message").startswith("unseen: ")]
    assert (len(cases), len(unseen)) == (6, len(models[MODEL].missed))


def test_a_report_follows_a_check_that_stops_verifying_idles_and_recovers(folder):
    clock = Clock()
    reporter = Reporter(folder, Mode.ENFORCE, clock)
    reporter.facts, reporter.coverage = facts(), {"checksum": "active"}

    def after(seconds, outcome="verified", requests=0):
        clock.now += seconds
        for _ in range(requests):
            reporter.count_checks({Check.CHECKSUM: outcome})
        reporter.flush()
        return protection.coverage([reporter.snapshot()])["checksum"]

    assert after(1, requests=5000) == after(1, "device_timeout", 2) == after(86_400) == "active"
    assert after(1, "layout_differs", 5) == after(86_400) == "layout_differs"
    assert after(1, requests=20) == "active"
    assert after(1, "layout_differs", 30) == after(1, requests=20) == "layout_differs"
    assert after(RECENT_S) == "active"


def test_a_busy_checks_latest_requests_are_few():
    recent = RecentOutcomes()
    for second in range(1, 50):
        recent.update({"length": {"verified": 1000 * second}}, second)

    latest = recent.update({"length": {"verified": 49_000, "hook_error": 50}}, 50)

    assert latest == {"length": {"hook_error": 50, "verified": 150}}
