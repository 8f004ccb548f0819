import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvwatch.lab.cluster import MODEL, ROLES
from kvwatch.lab.models import Model
from kvwatch.lab.process import run
from tests.engine import scenarios, traffic
from tests.engine.setups import (
    DISAGGREGATED,
    EAGLE,
    IN_CI,
    PAGED,
    PARALLEL,
    SINGLE,
    SPECULATIVE,
    STATE,
    TIERED,
)

_IN_CI = (*IN_CI, "eagle-on-decode")


@pytest.mark.setups(*DISAGGREGATED, *EAGLE, ci=_IN_CI)
def test_each_rank_reports_its_facts_and_its_hooks(deployment):
    spec = deployment.lab.spec
    for role, pool in zip(ROLES, (spec.prefill_pool, spec.decode_pool), strict=True):
        ranks = deployment.ranks(role)

        assert [rank["rank"] for rank in ranks] == list(range(spec.ranks.tp))
        assert [rank["leader"] for rank in ranks] == [True] + [False] * (spec.ranks.tp - 1)
        for rank in ranks:
            assert (rank["role"], rank["model"], rank["version"]) == (role, MODEL, spec.sglang)
            assert (rank["pool_tokens"], rank["page_size"]) == (pool, spec.page_size)
            assert rank["context_length"] == 2048
            assert 0 < min(pool, 2048) - rank["input_limit"] <= 32
            assert set(rank["hooks"].values()) == {True}
            assert set(rank["coverage"].values()) == {"active"}


@pytest.mark.setups(
    *("0.5.19", *PAGED, *SPECULATIVE, *TIERED, *STATE, *PARALLEL, "dsa", "unknown"),
    ci=(*_IN_CI, "file"),
)
def test_greedy_output_is_the_same_as_without_hooks_and_is_verified(deployment):
    spec, expected = deployment.lab.spec, deployment.baseline

    outputs = traffic.greedy_outputs(deployment.lab)

    if spec.ranks.dp > 1:  # a hit depends on which rank's turn it is
        outputs, expected = ([text for text, _ in o.values()] for o in (outputs, expected))
    elif spec.model is not Model.TINY_RECURRENT:  # its state is cached only where a prompt ended
        assert outputs["prefix hit"][1] > 256, "the prompt was meant to hit the cache"
    assert outputs == expected
    assert deployment.findings() == []
    assert deployment.handoffs() == ({} if spec.single_node else {"verified": len(outputs)})


@pytest.mark.setups(*TIERED, *STATE, *PARALLEL, "dsa", "eagle3", "mtp", "ngram", ci=())
def test_every_check_runs_and_is_silent_under_traffic_with_aborts(deployment):
    traffic.concurrent_mix(deployment.lab, seed=7)

    assert deployment.findings() == []
    for rank in (rank for role in deployment.lab.roles for rank in deployment.ranks(role)):
        assert set(rank["coverage"].values()) <= {"active", "no_handoff"}
        assert not rank["counters"]["hook_errors"]
        assert rank["counters"]["checks"]["ownership"].keys() == {"verified"}


@pytest.mark.setups(*SPECULATIVE, ci=_IN_CI)
def test_drafts_are_accepted_and_rejected_without_a_finding(deployment, setup):
    """A model that drafts for itself is always right."""
    answer = traffic.generate(deployment.router, 61, text=scenarios.PROMPT).json()

    steps = answer["meta_info"]["spec_verify_ct"]
    assert steps == 20 if setup == "standalone" else 15 < steps < 60
    assert deployment.findings() == []
    assert not deployment.counters().hook_errors


@pytest.mark.setups(*SINGLE, "standalone")
def test_a_single_node_server_is_silent_and_verified_under_mixed_traffic(deployment):
    before = deployment.counters().checks.get("ownership", {}).get("verified", 0)

    outputs = traffic.greedy_outputs(deployment.lab)
    completed = traffic.concurrent_mix(deployment.lab, seed=7)

    assert outputs["prefix hit"][1] > 256, "the prompt was meant to hit the cache"
    assert outputs["whole prompt cached"][0] == outputs["chunked"][0]
    assert deployment.findings() == []
    counters = deployment.counters()
    assert counters.checks["ownership"].keys() == {"verified"}
    assert counters.checks["ownership"]["verified"] - before >= len(outputs) + completed
    assert not counters.hook_errors
    assert {
        check for check, state in deployment.ranks()[0]["coverage"].items() if state == "active"
    } == {"latch", "ownership", "seals", "inputs", "scrub", "tripwire"}


@pytest.mark.setups(*DISAGGREGATED, *EAGLE)
def test_concurrent_traffic_with_aborts_and_health_checks_raises_nothing(deployment):
    completed = traffic.concurrent_mix(deployment.lab, seed=7)

    handoffs = deployment.handoffs()
    # An abort can reach prefill while it sends, and decode then fails that handoff.
    assert handoffs.pop("failed", 0) <= deployment.counters().checks["length"].get("aborted", 0)
    assert set(handoffs) == {"verified"}
    assert completed <= handoffs["verified"]
    assert deployment.findings() == []
    for rank in (rank for role in ROLES for rank in deployment.ranks(role)):
        assert not rank["counters"]["hook_errors"]
        assert rank["counters"]["checks"]["ownership"]["verified"] >= completed


def test_metrics_count_a_request_once_whatever_the_ranks(deployment):
    def totals():
        deployment.let_reports_land()
        sums = {}
        for family in text_string_to_metric_families(deployment.decode.get("/metrics").text):
            for sample in family.samples:
                key = sample.name + sample.labels.get("result", "")
                sums[key] = sums.get(key, 0) + sample.value
        return sums

    before = totals()
    traffic.generate(deployment.router, input_ids=traffic.tokens(100, "metrics")).raise_for_status()
    grown = {name: value - before[name] for name, value in totals().items()}

    assert grown["kvwatch_transfer_reserved_tokens_total"] == 100
    assert grown["kvwatch_transfer_written_tokens_total"] == 100
    assert grown["kvwatch_unwritten_pages_total"] == 0
    assert grown["kvwatch_handoffs_totalverified"] == 1
    assert grown["kvwatch_checksums_totalmatch"] == deployment.lab.spec.ranks.tp


@pytest.mark.setups("0.5.19", "1.0.1")
def test_agents_run_without_torch_and_hooks_come_from_a_no_deps_install(deployment):
    """0.5.19 installs both from a built wheel, and 1.0.1 from a git URL."""
    locate = "import importlib.util as u, sys; print(*(u.find_spec(n) for n in sys.argv[1:]))"
    engine_python = deployment.lab.folder / "venv-hooks" / "bin" / "python"
    installed = {p.name.split("-")[0] for p in engine_python.parents[1].rglob("*.dist-info")}

    assert run(deployment.agent_python, "-I", "-c", locate, "torch", "numpy") == "None None\n"
    assert "venv-hooks" in run(engine_python, "-I", "-c", locate, "kvwatch")
    assert installed == {"kvwatch", "kvwatch_lab_plugin", "pip"}
    assert deployment.decode.get("/healthz").is_success
