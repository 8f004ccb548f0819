"""A round is clean only if it has tried the lengths that are served, and the signals asked for."""

import functools
import json

import httpx
import pytest

from kvwatch.canary.model import HITS, Options, Signal, Verdict
from kvwatch.canary.rounds import Canary
from kvwatch.cli import probe
from kvwatch.engines import discovery
from tests.unit.canary.gateway import MILLION, Gateway
from tests.unit.canary.toy import KEY, Toy
from tests.unit.samples import MODEL
from tests.unit.servers import ENGINES, ROUTER


def test_a_sound_gateway_is_clean_once_its_stated_context_is_tried_at_a_bounded_cost():
    gateway = Gateway()

    result = gateway.round()

    assert result.verdict is Verdict.CLEAN
    assert max(p.prompt_tokens for p in result.probes if p.signal is Signal.RECALL) > MILLION - 64
    assert result.tokens_spent < 8 * MILLION


def test_a_gateway_that_holds_half_of_its_stated_million_is_caught():
    result = Gateway(holds=500_000).round(plant_tokens=160)

    assert result.verdict in HITS
    assert result.hit.prompt_tokens > 500_000


def test_lost_facts_at_the_longest_length_rule_out_clean_where_nothing_else_shows():
    gateway = Gateway(8192, 8192, holds=4000)
    gateway.skips_prefill = False

    result = gateway.round(plant_tokens=160)

    assert result.verdict is Verdict.INCONCLUSIVE
    assert "did not come back" in result.detail


@pytest.mark.parametrize(
    ("field", "stated"),
    [("context_length", 200_000), ("context_window", 200_000.0), ("max_model_len", "200000")],
)
def test_the_context_is_read_however_a_gateway_states_it(field, stated):
    gateway = Gateway(stated, 200_000, field=field)

    assert gateway.round().verdict is Verdict.CLEAN
    assert max(gateway.sent) == 200_000


def test_a_refusal_on_the_way_does_not_speak_for_the_stated_length():
    gateway = Gateway(8192, 8192, holds=4000)
    gateway.refuses = lambda tokens: 2000 < tokens < 3000 and 413

    assert gateway.round(plant_tokens=160).verdict in HITS


def test_a_gateway_that_clearly_refuses_its_stated_length_is_clean():
    gateway = Gateway(takes=3000)

    assert gateway.round().verdict is Verdict.CLEAN
    assert max(gateway.sent) >= MILLION - 64


@pytest.mark.parametrize("stated", [8192, None])
def test_a_failure_that_is_no_clear_refusal_is_risked_once_and_is_not_clean(stated):
    gateway = Gateway(stated, 8192)
    gateway.refuses = lambda tokens: tokens > 2000 and 504

    result = gateway.round()

    assert result.verdict is Verdict.INCONCLUSIVE
    assert "2560 tokens failed with no clear refusal" in result.detail
    assert sum(tokens > 2000 for tokens in gateway.sent) == 1


@pytest.mark.parametrize(
    ("stated", "options", "why"),
    [
        (MILLION, {"search_tokens": 4096}, "4096 tokens, and the endpoint states a context of"),
        (MILLION, {"short": True}, "the endpoint states a context of 1048576"),
        (MILLION, {"lengths": (300, 400)}, "the endpoint states a context of 1048576"),
        (None, {"short": True}, "limit was not searched for"),
        (None, {}, "every length up to 131072 tokens was served"),
    ],
)
def test_a_round_that_stops_short_of_the_context_says_so(stated, options, why):
    result = Gateway(stated).round(**options)

    assert result.verdict is Verdict.INCONCLUSIVE
    assert why in result.detail


def test_a_short_round_on_engines_with_a_long_context_is_not_clean():
    info = {"context_length": MILLION}
    toy = Toy(limits=dict.fromkeys(ENGINES, MILLION - 6), info=dict.fromkeys(ENGINES, info))

    result = toy.round(short=True)

    assert (result.verdict, result.passed) == (Verdict.INCONCLUSIVE, [])
    assert f"the engines take {MILLION - 7}" in result.detail


@pytest.mark.parametrize("signal", [Signal.RECALL, Signal.TIMING])
def test_lengths_over_prefills_limit_are_tried_without_acceptance_too(signal):
    assert Toy("leak").round(signals=frozenset([signal])).verdict is Verdict.ANOMALY


def test_the_one_failure_that_is_risked_behind_a_router_is_at_the_longest_length():
    toy = Toy("hang")

    toy.round(direct=False)

    assert max(len(toy._ids(body["prompt"])) for *_, body in toy.requests) > 704 - 64


def test_an_engine_has_not_passed_while_one_of_its_ranks_has_not():
    class OneRankDown(Toy):
        def _generate(self, base, body):
            return httpx.Response(503) if body["routed_dp_rank"] else super()._generate(base, body)

    toy = OneRankDown(info={role: {"internal_states": [{}, {}]} for role in ENGINES})

    assert toy.round(short=True).passed == []


def test_a_round_that_is_told_to_stop_sends_nothing_more():
    toy = Toy()
    engines = discovery.survey(toy.client(), ROUTER, []).engines

    result = Canary(toy.client(), KEY, toy.timer).run(
        MODEL, engines, Options(), must_stop=lambda: len(toy.requests) >= 4
    )

    assert (result.verdict, len(toy.requests)) == (Verdict.INCONCLUSIVE, 4)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (["--signal=timing", "--signal=isolation"], "isolation reached no verdict"),
        (["--signal=timing", "--signal=echo", "--plant-tokens=160"], "echo reached no verdict"),
        (["--deep", "--plant-tokens=160", "--signal=echo", "--signal=recall"], "echo reached no"),
        (["--length=200"], "the longest length asked for was 200"),
    ],
)
def test_probe_does_not_exit_0_with_something_untried(kvwatch, monkeypatch, options, why):
    toy = Toy(drops_salt=True)
    monkeypatch.setattr(probe, "Client", toy.client)
    monkeypatch.setattr(probe, "Canary", functools.partial(Canary, timer=toy.timer))

    status, out, _ = kvwatch("probe", ROUTER, "--no-direct", "--json", *options)

    assert status == 3
    assert why in json.loads(out)["detail"]


def test_behind_a_router_a_marker_is_sought_at_the_shortest_length_that_leaks():
    result = Toy("leak").round(direct=False)

    assert (result.hit.signal, result.hit.prompt_tokens) == (Signal.ECHO, 321)
