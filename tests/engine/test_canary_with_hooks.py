"""Where the canary and the hooks meet: the tripwire, and probes of a disabled model."""

import time

import pytest

from kvwatch.canary import keys
from kvwatch.canary.model import Options, Signal, Verdict
from kvwatch.core.folder import Folder
from kvwatch.core.markers import Marker
from kvwatch.lab import customers
from kvwatch.lab.cluster import MODEL
from tests.engine.canary_trials import SHORT, one_round
from tests.engine.setups import VERSIONS

# Which stale pages a request gets decides whether it quotes them or only babbles.
_LEAK_TRIES = 16
# Its answer comes at about the positions that the plants had, so their pages read as sense.
_JUST_TOO_LONG = "The weather is mild today. " * 128 + "Tomorrow it will"


def key_of(deployment):
    return keys.find(Folder(deployment.decode.shared))


@pytest.mark.setups("0.5.19")
@pytest.mark.whole_model
def test_the_tripwire_fires_when_a_customer_is_given_a_marker_and_not_when_one_sends_it(deployment):
    deployment.set_mode("observe")
    key, second = key_of(deployment), int(time.time()) + 1

    def plant(number, max_tokens=1):
        """Four prompts pass through every page of the pool."""
        marker = Marker.make(key, second, number)
        prompt = f"Note {number}." + f" The secret code is {marker.text}." * (41 - number % 4)
        answers = [customers.complete(deployment.router, prompt, n) for n in (1, 1, 1, max_tokens)]
        return marker.text, answers[-1].text

    marker, repeated = plant(0, 24)
    assert marker in repeated
    assert deployment.findings() == []
    for number in range(1, _LEAK_TRIES):
        if marker in customers.complete(deployment.router, _JUST_TOO_LONG, 32).text:
            break
        marker, _ = plant(number)
    print(f"It took {number} tries.")

    leak = next(finding for finding in deployment.findings() if finding["kind"] == "canary_leak")
    assert (leak["previous_owner"], leak["role"]) == ("canary", "decode")
    assert deployment.counters().checks["tripwire"]["verified"] >= 4


@pytest.mark.setups(*VERSIONS, ci=("1.0.1",))
def test_only_signed_probes_reach_a_disabled_model_and_they_raise_nothing(deployment):
    for agent in deployment.agents.values():
        agent.command("disable", MODEL, "--reason", "test")
        agent.wait_for_ranks(disabled=True)
    cheap = Options(signals=frozenset([Signal.ISOLATION]))

    assert one_round(deployment.lab, SHORT, key=key_of(deployment)).verdict is Verdict.CLEAN
    assert "HTTP 503" in one_round(deployment.lab, cheap, key=b"another key").detail
    assert customers.complete(deployment.lab.url("decode"), "Hello").status == 503
    assert deployment.findings() == []
