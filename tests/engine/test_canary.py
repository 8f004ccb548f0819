"""One canary round of each kind, on engines without hooks. `make canary` runs the full counts."""

from dataclasses import replace

import pytest

from kvwatch.canary.model import HITS, Options, Signal, Verdict
from kvwatch.core.findings import Kind
from kvwatch.lab.faults import Fault
from tests.engine.canary_trials import SHORT, WITHOUT_ECHO, one_round, other_traffic
from tests.engine.setups import PAGED, VERSIONS

pytestmark = pytest.mark.hooks(prefill=False, decode=False)
_PLANT_TOKENS = 160
_MORE = {
    "0.5.19": {"prefill2": 2560, "decode2": 50 * _PLANT_TOKENS},
    "1.0.1": {"prefill2": 768},
}


def beside_traffic(deployment, options, *engines):
    """Returns the round and the customers' statuses."""
    if set(engines) - set(deployment.lab.roles):
        deployment.extend(_MORE[deployment.setup])
    deployment.lab.route(*engines or deployment.lab.roles)
    with other_traffic(deployment.lab) as statuses:
        result = one_round(deployment.lab, options)
    print(*result.probes, sep="\n")
    return result, set(statuses)


@pytest.mark.setups("0.5.19")
@pytest.mark.parametrize("decodes", ["decode", "decode decode2", "decode2"])
@pytest.mark.whole_model
def test_the_incident_is_proved_whatever_the_decode_nodes(deployment, decodes):
    options = replace(SHORT, plant_tokens=_PLANT_TOKENS)

    result, _ = beside_traffic(deployment, options, "prefill", *decodes.split())

    assert (result.verdict, result.hit.kind) == (Verdict.LEAK, Kind.UNWRITTEN_PAGES)


@pytest.mark.setups("0.5.19")
@pytest.mark.whole_model
def test_half_stale_pages_are_reported_without_echo(deployment):
    deployment.lab.inject(Fault.LOSE_PAGES)
    options = replace(WITHOUT_ECHO, plant_tokens=_PLANT_TOKENS)

    # The target is 18 rounds in 20, so one may miss.
    rounds = (beside_traffic(deployment, options, "prefill2", "decode")[0] for _ in range(3))

    assert any(result.verdict in HITS for result in rounds)


@pytest.mark.setups("0.5.19", "1.0.1")
@pytest.mark.whole_model
def test_a_healthy_deployment_gives_no_hit_and_its_customers_no_error(deployment):
    prefill = "prefill2" if deployment.setup == "0.5.19" else "prefill"

    result, statuses = beside_traffic(deployment, SHORT, prefill, "decode")

    assert (result.hit, statuses) == (None, {200})
    clean = {probe.signal for probe in result.probes if probe.verdict is Verdict.CLEAN}
    assert clean >= {Signal.ACCEPTANCE, Signal.ISOLATION}


@pytest.mark.setups("1.0.1")
def test_a_fixed_engine_with_the_short_pool_refuses_and_its_customers_see_nothing(deployment):
    result, statuses = beside_traffic(deployment, SHORT, "prefill2", "decode")

    assert (result.verdict, statuses) == (Verdict.CLEAN, {200})
    assert "refused" in next(p.outcome for p in result.probes if p.prompt_tokens == 769)


@pytest.mark.setups(*PAGED)
def test_a_dropped_salt_is_a_hit_under_another(deployment):
    deployment.lab.inject(Fault.DROP_SALT)

    result = one_round(deployment.lab, Options(signals=frozenset([Signal.ISOLATION])))

    assert (result.verdict, result.hit.kind) == (Verdict.LEAK, Kind.CACHE_IDENTITY)


@pytest.mark.setups(*VERSIONS, ci=("1.0.1",))
def test_the_engine_survives_influences_fields_and_a_small_plant_says_so(deployment):
    influence = Options(
        signals=frozenset([Signal.INFLUENCE]), deep=True, lengths=(160,), plant_tokens=160
    )

    result, statuses = beside_traffic(deployment, influence)

    assert (result.verdict, statuses) == (Verdict.INCONCLUSIVE, {200})
    assert "probably never reused" in result.detail
