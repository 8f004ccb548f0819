"""Whole rounds: each signal fires on its fault, and is silent without it."""

import dataclasses
import random

import pytest

from kvwatch.canary.model import DEFAULT_SIGNALS, Options, Signal, Verdict
from kvwatch.canary.rounds import Canary
from kvwatch.core import markers
from kvwatch.core.findings import Kind
from kvwatch.engines import discovery
from tests.unit.canary.toy import DECODE_LIMIT, KEY, PREFILL_LIMIT, Toy, verdicts
from tests.unit.samples import MODEL
from tests.unit.servers import ENGINES, ROUTER


def alone(signal, tokens=640):
    return {"signals": frozenset([signal]), "lengths": (tokens,), "deep": True}


def lengths_sent(toy, base):
    return [
        len(body["input_ids"])
        for to, path, body in toy.requests
        if (to, path) == (base, "/generate")
    ]


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("too_long", ["refuse", "cut"])
def test_a_healthy_deployment_is_clean_by_every_routine_signal(too_long, direct):
    result = Toy(too_long).round(direct=direct)

    assert result.verdict is Verdict.CLEAN
    assert verdicts(result) == dict.fromkeys(
        ["acceptance", "recall", "timing", "isolation"], "clean"
    )
    assert result.planted_tokens == 0
    assert sum(probe.tokens_spent for probe in result.probes) <= result.tokens_spent


def test_lengths_are_exact_around_each_limit_and_boundary():
    toy = Toy(info={"prefill": {"chunked_prefill_size": 256}, "decode": {}})

    toy.round()

    edges = (162, 256, PREFILL_LIMIT, PREFILL_LIMIT + 6, DECODE_LIMIT, 704)
    assert {edge + step for edge in edges for step in (-1, 0, 1)} <= set(
        lengths_sent(toy, ENGINES["prefill"])
    )


def test_what_prefill_refuses_reserves_nothing_on_decode_and_never_meets_the_router():
    toy = Toy()

    toy.round()

    assert max(lengths_sent(toy, ENGINES["decode"])) == PREFILL_LIMIT - 1
    assert ROUTER not in {base for base, _, _ in toy.requests}


def test_no_length_is_sent_that_would_block_decodes_queue():
    toy = Toy("leak", info={"prefill": {}, "decode": {"num_reserved_decode_tokens": 100}})

    assert toy.round().verdict is Verdict.LEAK
    assert max(lengths_sent(toy, ENGINES["decode"])) <= 704 - 100


def test_an_answer_to_more_than_prefill_holds_proves_unwritten_pages():
    result = Toy("leak", mute=True).round(short=True)

    assert (result.verdict, result.hit.kind) == (Verdict.LEAK, Kind.UNWRITTEN_PAGES)
    assert result.planted_tokens == 0


def test_through_a_router_the_same_answer_is_only_a_suspicion_until_a_marker_comes_back():
    result = Toy("leak").round(short=True, direct=False)

    assert verdicts(result) == {"acceptance": "anomaly", "echo": "leak"}
    assert result.hit.kind is Kind.CANARY_LEAK


def test_a_hang_behind_the_router_is_a_refusal_and_is_risked_once():
    toy = Toy("hang")

    result = toy.round(direct=False)

    assert result.verdict is Verdict.CLEAN
    prompts = [body["prompt"] for _, _, body in toy.requests]
    assert sum(len(toy._ids(prompt)) >= PREFILL_LIMIT for prompt in prompts) == 1
    assert {p.verdict for p in result.probes if "not sent" in p.outcome} == {Verdict.INCONCLUSIVE}


@pytest.mark.parametrize("signal", [Signal.ECHO, Signal.INFLUENCE])
def test_a_deep_signal_alone_proves_the_leak_and_shows_no_marker(signal):
    result = Toy("leak").round(**alone(signal))

    assert (result.verdict, result.hit.kind) == (Verdict.LEAK, Kind.CANARY_LEAK)
    assert not set(repr(result).split()) & set(markers.WORDS)


def test_influence_finds_what_the_text_does_not_show():
    signals = frozenset([Signal.ECHO, Signal.INFLUENCE])

    result = Toy("leak", mute=True).round(signals=signals, lengths=(640,), deep=True)

    assert verdicts(result) == {"echo": "clean", "influence": "leak"}


@pytest.mark.parametrize("signal", [Signal.ECHO, Signal.INFLUENCE])
def test_a_deep_signal_is_silent_on_a_healthy_deployment(signal):
    assert verdicts(Toy().round(**alone(signal, 250))) == {signal.value: "clean"}


def test_a_plant_that_was_probably_never_reused_says_so():
    result = Toy().round(**alone(Signal.ECHO, 250), plant_tokens=160)

    assert result.verdict is Verdict.INCONCLUSIVE
    assert "22.7% of the pool, was probably never reused" in result.detail


@pytest.mark.parametrize("signal", [Signal.RECALL, Signal.TIMING])
def test_a_routine_signal_alone_calls_the_incident_an_anomaly(signal):
    result = Toy("leak").round(**alone(signal))

    assert (result.verdict, result.hit.kind) == (Verdict.ANOMALY, Kind.CANARY_ANOMALY)


def test_half_stale_pages_are_reported_without_echo():
    result = Toy(half_stale=True).round(short=True, signals=DEFAULT_SIGNALS - {Signal.ECHO})

    assert verdicts(result)["recall"] == "anomaly"
    assert "influence" in verdicts(result)


def test_a_weak_model_is_not_guilty():
    toy = Toy(weak=True)

    found = {verdicts(toy.round(short=True))["recall"] for _ in range(8)}

    assert "inconclusive" in found
    assert found <= {"inconclusive", "clean"}


def test_an_answer_that_the_context_cuts_short_has_lost_no_fact():
    result = Toy(longest_answer=1).round(**alone(Signal.RECALL, 250))

    assert verdicts(result) == {"recall": "inconclusive"}


def test_a_queue_is_not_mistaken_for_a_skipped_prefill():
    toy = Toy(queue_s=lambda: random.expovariate(0.5))

    results = [toy.round(signals=frozenset([Signal.TIMING])) for _ in range(6)]

    assert any("as by chance" in probe.outcome for result in results for probe in result.probes)
    assert {result.verdict for result in results} == {Verdict.CLEAN}


def test_a_hit_under_another_salt_is_a_cache_identity_finding():
    result = Toy(drops_salt=True).round(short=True)

    assert (result.verdict, result.hit.kind) == (Verdict.LEAK, Kind.CACHE_IDENTITY)


@pytest.mark.parametrize(("salted", "verdict"), [(False, "unsupported"), (True, "leak")])
def test_an_endpoint_that_ignores_salts_is_guilty_only_if_it_promised(salted, verdict):
    result = Toy(drops_salt=True).round(short=True, direct=False, salted=salted)

    assert verdicts(result)["isolation"] == verdict


def test_the_abort_race_finds_a_late_write():
    result = Toy(writes_late=True).round(signals=frozenset([Signal.ABORT_RACE]))

    assert (verdicts(result), result.hit.kind) == ({"abort_race": "leak"}, Kind.CANARY_LEAK)


def test_the_abort_race_is_off_unless_asked_for_and_aborts_on_decode():
    toy = Toy()
    assert "abort_race" not in verdicts(toy.round())

    result = toy.round(signals=frozenset([Signal.ABORT_RACE]))

    assert verdicts(result) == {"abort_race": "clean"}
    assert {base for base, path, _ in toy.requests if path == "/abort_request"} == {
        ENGINES["decode"]
    }


@pytest.mark.parametrize(
    ("version", "field"), [("0.5.19", "top_logprobs_num"), ("1.0.1", "token_ids_logprob")]
)
def test_log_probabilities_are_asked_of_decode_alone_in_a_way_that_it_survives(version, field):
    toy = Toy(info={role: {"version": version} for role in ENGINES})

    toy.round(**alone(Signal.INFLUENCE, 250))

    asked = {(base, name) for base, _, body in toy.requests for name in body if "logprob" in name}
    assert {name for _, name in asked} - {"return_logprob", "return_text_in_logprobs"} == {field}
    assert {base for base, _ in asked} == {ENGINES["decode"]}


def test_every_data_parallel_rank_is_probed_with_its_requests_pinned():
    two_ranks = {"internal_states": [{}, {}]}
    toy = Toy(info=dict.fromkeys(ENGINES, two_ranks))

    result = toy.round(short=True)

    assert len({probe.lane for probe in result.probes}) == 2
    assert {(base, body["routed_dp_rank"]) for base, _, body in toy.requests} == {
        (url, rank) for url in ENGINES.values() for rank in (0, 1)
    }
    assert all(b["bootstrap_room"] % 2 == b["disagg_prefill_dp_rank"] for _, _, b in toy.requests)


def test_an_unknown_limit_is_found_by_search():
    result = Toy().round(blind=True)

    assert result.verdict is Verdict.CLEAN
    assert 0.98 * PREFILL_LIMIT < result.probes[0].prompt_tokens < PREFILL_LIMIT


def test_the_incident_is_found_behind_an_endpoint_that_tells_nothing():
    assert Toy("leak").round(blind=True).verdict is Verdict.LEAK


@pytest.mark.parametrize("down", [ROUTER, *ENGINES.values()])
def test_a_part_that_cannot_be_reached_is_never_clean(down):
    assert Toy(down={down}).round().verdict is Verdict.INCONCLUSIVE


def test_a_node_is_not_taken_for_probed_because_its_name_begins_anothers():
    toy = Toy()
    engines = discovery.survey(toy.client(), ROUTER, []).engines
    shy = dataclasses.replace(engines[0], name=engines[0].name[:-1], direct=None)

    result = Canary(toy.client(), KEY, toy.timer).run(MODEL, [*engines, shy], Options(), url=None)

    assert result.verdict is Verdict.INCONCLUSIVE
    assert f"{shy.name} could not be probed" in result.detail
