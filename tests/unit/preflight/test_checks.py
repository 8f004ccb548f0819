import dataclasses
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvwatch.core.reports import Counters
from kvwatch.engines import hook_files, versions
from kvwatch.preflight import junit, suite
from kvwatch.preflight.results import Deployment
from tests.unit.preflight.engines import CONTEXT, engine, hookless, report

P, D = "prefill", "decode"


def run(*engines, unreadable=None, **options):
    return suite.run(Deployment(engines=engines, **options), unreadable or {})


def problems(*engines, **options):
    found = run(*engines, **options)
    return {(r.check, r.status.value) for r in found if r.status.value != "pass"}


def only(check, *engines, **options):
    (result,) = [r for r in run(*engines, **options) if r.check == check and r.fix]
    return result


def test_a_sound_deployment_passes_every_check():
    results = run(engine(P), engine(D))

    assert {result.status.value for result in results} == {"pass"}
    assert len({result.check for result in results}) == 11
    assert suite.verdict(results, strict=True).value == "safe"


def test_the_incident_fails_with_both_numbers_and_blames_prefill_alone():
    engines = engine(P, pool=681_280), engine(D)

    pool, limit = only("pool", *engines), only("input_limit", *engines)

    assert problems(*engines) == {("pool", "fail"), ("input_limit", "fail")}
    assert "681280 tokens, fewer than the context length of 1048576" in pool.detail
    assert "--context-length 681280" in pool.fix
    assert limit.values == {"prefill_longest_prompt": 681_274, "decode_longest_prompt": 1_048_570}
    assert pool.engines == limit.engines == ("prefill:1",)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([P, D]), st.integers(99, 103), st.sampled_from(["0.5.23", "1.0"])
        ),
        min_size=1,
        max_size=6,
    )
)
def test_a_node_is_blamed_exactly_when_some_prompt_would_leak_through_it(nodes):
    engines = [
        engine(role, context=context, version=version, engine=f"e:{n}")
        for n, (role, context, version) in enumerate(nodes)
    ]

    def accepts(node, tokens):
        return tokens <= node.input_limit if node.version == "1.0" else tokens < node.input_limit

    leaking = {
        side.name
        for prefill in engines
        for decode in engines
        for side in (prefill, decode)
        if (prefill.role, decode.role) == (P, D)
        and any(accepts(decode, n) and not accepts(prefill, n) for n in range(90, 110))
    }
    failed = [r for r in run(*engines) if (r.check, r.status.value) == ("input_limit", "fail")]
    assert {name for result in failed for name in result.engines} == leaking


@pytest.mark.parametrize("prefill", [{"pool": 681_280}, {"context": 9000}, {"version": "0.5.23"}])
@pytest.mark.parametrize("prefill_version", ["0.5.23", "1.0.1"])
def test_the_setting_that_is_offered_mends_the_limit(prefill, prefill_version):
    short = engine(P, **{"version": prefill_version} | prefill)
    context = int(only("input_limit", short, engine(D)).fix.split()[2])

    assert ("input_limit", "fail") not in problems(short, engine(D, context=context))
    assert ("input_limit", "fail") in problems(short, engine(D, context=context + 1))


def test_one_short_rank_is_named():
    ranks = [report(P, pool=pool, rank=n) for n, pool in enumerate([2_040_000, 9000, 2_040_000])]

    assert only("pool", hook_files.engine(ranks), engine(D)).subject == "prefill:1 (rank 1)"


def test_a_context_parallel_rank_that_gives_only_its_share_is_not_short():
    shared = engine(D, pool=300_000, input_limit=CONTEXT - 6)

    assert problems(engine(P), shared) == set()


@pytest.mark.parametrize(
    ("prefill", "decode", "expected"),
    [
        ({}, {"pool": 9000}, {("pool", "fail")}),
        ({}, {"context": CONTEXT + 1}, {("input_limit", "fail")}),
        ({}, {"context": 9000}, set()),
        ({"setup": {"auto_truncate": True}}, {}, set()),
        ({"setup": {"auto_truncate": True}}, {"context": 9000}, {("auto_truncate", "fail")}),
        ({"setup": {"auto_truncate": None}}, {}, {("auto_truncate", "unknown")}),
        ({"setup": {"deferred_release": False}}, {}, {("deferred_release", "fail")}),
        ({}, {"setup": {"deferred_release": False}}, {("deferred_release", "fail")}),
        ({}, {"setup": {"deferred_release": None}}, {("deferred_release", "unknown")}),
        ({"setup": {"batch_pages": 0}}, {}, {("transfer_batches", "warn")}),
        ({"setup": {"batch_pages": 6001}}, {}, {("transfer_batches", "warn")}),
        ({"setup": {"batch_pages": 5999}}, {}, set()),
        ({}, {"setup": {"release_timeout_s": 4}}, {("transfer_batches", "warn")}),
        ({"setup": {"batch_pages": 0, "transport": "nixl"}}, {}, set()),
        ({"setup": {"page_bytes": None}}, {}, {("transfer_batches", "unknown")}),
        ({"setup": {"transfer_timeout_s": None, "batch_pages": 999}}, {}, set()),
        (
            {"setup": {"transfer_timeout_s": None, "batch_pages": 1001}},
            {},
            {("transfer_batches", "unknown")},
        ),
        ({"model": "other"}, {}, {("model", "fail")}),
        ({"page_size": 64}, {}, {("page_size", "fail")}),
        ({"setup": {"kv_dtype": "float16"}}, {}, {("kv_dtype", "fail")}),
        ({"setup": {"kv_dtype": "float8_e4m3"}}, {"setup": {"kv_dtype": "float8_e4m3fn"}}, set()),
        ({"setup": {"kv_dtype": None, "kv_dtype_follows": "auto"}}, {}, {("kv_dtype", "unknown")}),
        ({}, {"counters": Counters(handoffs={"fake": 9})}, {("corruption_detection", "unknown")}),
        ({"counters": Counters()}, {}, {("corruption_detection", "unknown")}),
        (
            {},
            {"counters": Counters(checks={"length": {"peer_without_hooks": 9}})},
            {("corruption_detection", "warn")},
        ),
    ],
)
def test_each_fault_trips_its_own_check_alone(prefill, decode, expected):
    assert problems(engine(P, **prefill), engine(D, **decode)) == expected


def test_the_batch_bound_that_is_offered_passes():
    offered = only("transfer_batches", engine(P, setup={"batch_pages": 0}), engine(D)).fix

    assert "SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES=3000," in offered
    assert problems(engine(P, setup={"batch_pages": 3000}), engine(D)) == set()


@pytest.mark.parametrize(
    ("version", "backports", "over_length", "transfer"),
    [
        ("0.5.9", [], "fail", "warn"),
        ("0.5.19", [], "fail", "warn"),
        ("0.5.19.post1+cu130", [], "fail", "warn"),
        ("0.5.19", ["over-length"], "warn", "warn"),
        ("0.5.19", ["early-reject"], "fail", "warn"),
        ("0.5.19", ["over-length", "early-reject"], "pass", "warn"),
        ("0.5.20", [], "warn", "warn"),
        ("0.5.22.dev41+gabc", [], "unknown", "warn"),
        ("0.5.22", [], "pass", "warn"),
        ("0.5.22", ["release-agreement"], "pass", "pass"),
        ("0.5.23", [], "pass", "pass"),
        ("0.5.100", [], "pass", "pass"),
        ("0.0.0.dev0", [], "unknown", "unknown"),
        ("nightly", [], "unknown", "unknown"),
    ],
)
def test_builds(version, backports, over_length, transfer):
    results = run(engine(P, version=version), backports=frozenset(backports))

    found = {result.check: result.status.value for result in results}
    assert (found["over_length_fix"], found["transfer_fixes"]) == (over_length, transfer)


def test_an_assumed_version_never_replaces_a_real_one():
    assumed = [versions.assume(engine(P, version=v), "1.0") for v in ("0.5.19", "0.0.0", "x")]

    assert [found.version for found in assumed] == ["0.5.19", "1.0", "1.0"]


@pytest.mark.parametrize(
    ("prefill", "decode", "logged", "expected"),
    [
        ({}, {}, {}, "warn"),
        ({}, {}, {"from_log": True}, "unknown"),
        ({"engine_checksum": True}, {"engine_checksum": True}, {}, "unknown"),
        ({}, {"engine_checksum": True}, {}, "warn"),
        ({"engine_checksum": True}, {"engine_checksum": True}, {"checksum_skipped": True}, "warn"),
        ({}, {"engine_canary": True}, {}, "unknown"),
        ({}, {"engine_canary": True}, {"canary_tokens": 5}, "pass"),
    ],
)
def test_the_engines_own_detectors_pass_only_once_seen_at_work(prefill, decode, logged, expected):
    node = dataclasses.replace(hookless(D, setup=decode), **logged)

    results = run(hookless(P, setup=prefill), node)

    assert (results[-1].check, results[-1].status.value) == ("corruption_detection", expected)


def test_a_ledger_that_cannot_run_warns_with_its_reason():
    rank = report(D)
    rank.coverage["ownership"] = "speculative_decoding"

    assert (
        "speculative_decoding"
        in only("corruption_detection", engine(P), hook_files.engine([rank])).detail
    )


@pytest.mark.parametrize(
    ("verified", "expected"), [(0, {("corruption_detection", "unknown")}), (3, set())]
)
def test_a_single_node_servers_hooks_pass_once_they_have_followed_a_request(verified, expected):
    counters = Counters(checks={check: {"verified": verified} for check in ("ownership", "inputs")})

    assert problems(engine("unified", counters=counters)) == expected


def test_models_behind_one_router_are_compared_each_with_its_own():
    other = {"model": "small", "context": 4096, "page_size": 1}
    engines = engine(P), engine(D), engine(P, engine="p:2", **other)

    assert problems(*engines, engine(D, engine="d:2", **other)) == set()
    assert ("model", "fail") in problems(*engines)
    assert {status for _, status in problems(*engines, complete=False)} == {"unknown"}


def test_a_single_node_server_with_a_short_pool_only_warns():
    assert problems(hookless("unified", pool=9000)) == {
        ("pool", "warn"),
        ("corruption_detection", "warn"),
    }


@pytest.mark.parametrize(
    ("engines", "unreadable", "lenient", "strict"),
    [
        ([engine(P), engine(D)], {"x": "down"}, "cannot tell", "cannot tell"),
        ([engine(P, pool=9000), engine(D)], {"x": "down"}, "unsafe", "unsafe"),
        ([engine(P)], {}, "cannot tell", "cannot tell"),
        ([], {}, "cannot tell", "cannot tell"),
        ([engine(P, setup={"batch_pages": 0}), engine(D)], {}, "safe", "unsafe"),
        ([engine(P, setup={"batch_pages": None}), engine(D)], {}, "safe", "cannot tell"),
    ],
)
def test_verdicts(engines, unreadable, lenient, strict):
    results = run(*engines, unreadable=unreadable)

    assert [suite.verdict(results, strict=s).value for s in (False, True)] == [lenient, strict]


@pytest.mark.parametrize(("strict", "counts"), [(False, (2, 1, 1)), (True, (3, 1, 0))])
def test_junit_is_red_where_the_exit_status_is_and_keeps_names_as_text(strict, counts):
    engines = engine(P, pool=9000, setup={"batch_pages": 0}), engine(D)

    xml = junit.render(run(*engines, unreadable={"<é>&\x00": "down"}), strict=strict)

    cases = ElementTree.fromstring(xml).find("testsuite")
    assert tuple(int(cases.get(name)) for name in ("failures", "errors", "skipped")) == counts
    assert int(cases.get("tests")) == len(cases)
    assert cases[0].get("name") == "<é>&\ufffd"
