"""When `kvwatch check` cannot tell, and what it makes of a saved `/server_info`."""

import json
from xml.etree import ElementTree

import pytest

from kvwatch.core import records
from kvwatch.preflight import suite
from kvwatch.preflight.results import Deployment
from tests.unit.preflight.engines import CONTEXT, hookless, report, start_up
from tests.unit.servers import ENGINE_KEY

ROLES = ("prefill", "decode")
VERSION = ("--assume-version", "1.0.1")
SHORT, AMPLE = 681_280, 2_040_000


@pytest.fixture
def check(kvwatch, tmp_path):
    def check(content, *options):
        path = tmp_path / "saved"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return kvwatch("check", "--engine", str(path), *options)[:2]

    return check


def log(**options):
    lines = start_up(padding="", **options) + start_up(
        role="decode", hour=11, padding="", **options
    )
    return "\n".join(lines)


def info(role, pool=AMPLE, **changes):
    return {
        "served_model_name": "glm",
        "api_key": ENGINE_KEY,
        "version": "1.0.1",
        "disaggregation_mode": role,
        "allow_auto_truncate": False,
        "page_size": 64,
        "context_length": CONTEXT,
        "max_total_num_tokens": pool,
        "max_req_input_len": min(pool, CONTEXT) - 6,
        "internal_states": [{"memory_usage": {"token_capacity": pool}}],
    } | changes


@pytest.mark.parametrize(
    ("options", "status", "last_words"),
    [
        ([], 3, "it depends on over_length_fix, deferred_release"),
        (["--assume-version", "0.5.19"], 1, "pass"),
        (["--assume-version", "0.5.20"], 3, "it depends on deferred_release"),
        (["--assume-version", "0.5.22"], 0, "pass"),
    ],
)
def test_a_sound_log_is_safe_only_for_a_release_that_is(check, options, status, last_words):
    code, out = check(log(), *options)

    assert code == status
    assert out.rstrip().endswith(last_words)


def test_every_output_shows_which_unknowns_decide(check):
    results = json.loads(check(log(), "--json")[1])["results"]
    errors = ElementTree.fromstring(check(log(), "--junit")[1]).findall(".//testcase[error]")

    deciding = {"over_length_fix", "deferred_release"}
    assert {result["check"] for result in results if result["decisive"]} == deciding
    assert {case.get("classname") for case in errors} == deciding


@pytest.mark.parametrize(
    ("prefill", "decode", "status"),
    [
        ({"version": "0.0.0"}, {}, "cannot tell"),
        (
            {"version": "0.5.20", "setup": {"deferred_release": None}},
            {"version": "0.5.20"},
            "cannot tell",
        ),
        ({"setup": {"kv_dtype": None, "kv_dtype_follows": "auto"}}, {}, "cannot tell"),
        ({"setup": {"auto_truncate": None}}, {"context": 9000}, "cannot tell"),
        ({"setup": {"auto_truncate": None}}, {}, "safe"),
        ({"setup": {"deferred_release": None, "batch_pages": None}}, {}, "safe"),
    ],
)
def test_an_unknown_that_could_fail_stops_the_command_and_not_the_agent(prefill, decode, status):
    deployment = Deployment(engines=[hookless("prefill", **prefill), hookless("decode", **decode)])

    results = suite.run(deployment, {})

    assert suite.verdict(results, strict=False).value == "safe"
    assert suite.verdict(suite.mark(results, deployment), strict=False).value == status


@pytest.mark.parametrize(("pool", "status"), [(SHORT, 1), (AMPLE, 0)])
def test_an_older_pool_line_ends_at_the_context_length(check, pool, status):
    options = "served_model_name='glm', page_size=1, dtype='auto', disaggregation_mode='{}'"
    lines = [
        f"[2025-03-01 10:00:00] server_args=ServerArgs({options.format(role)})\n"
        f"[2025-03-01 10:01:00 TP0] max_total_num_tokens={size}, max_prefill_tokens=16384,"
        f" max_running_requests=64, context_len={CONTEXT}"
        for role, size in zip(ROLES, (pool, AMPLE), strict=True)
    ]

    assert check("\n".join(lines), *VERSION)[0] == status


def test_an_option_inside_another_is_not_taken_for_the_engines(check):
    nested = {"model_overrides": {"page_size": 1}, "template": "x, 'allow_auto_truncate': True, ("}
    text = log().replace("server_args={", f"server_args={str(nested)[:-1]}, ", 1)

    assert check(text, *VERSION)[0] == 0


def test_a_name_is_read_in_the_encoding_that_is_given(check):
    content = log(served_model_name="модель").encode("cp1251")

    assert "модель, as on every" in check(content, "--encoding", "windows-1251")[1]
    assert check(content, "--encoding", "klingon")[0] == 2


@pytest.mark.parametrize(
    "write",
    [
        lambda infos: "".join(map(json.dumps, infos)),
        lambda infos: "\n".join(json.dumps(each, indent=2) for each in infos),
        lambda infos: json.dumps({"prefill": infos[:1], "decode": infos[1:]}),
        lambda infos: "".join(f"HTTP/1.1 200 OK\r\n\r\n{json.dumps(each)}\n" for each in infos),
        lambda infos: "".join(f"pod-{n}: {json.dumps(each)}\n" for n, each in enumerate(infos)),
    ],
    ids=["run together", "indented", "in an envelope", "with headers", "behind names"],
)
@pytest.mark.parametrize(("pool", "status"), [(SHORT, 1), (AMPLE, 0)])
def test_saved_server_infos_are_judged(check, write, pool, status):
    code, out = check(write([info("prefill", pool), info("decode")]))

    assert code == status
    assert ENGINE_KEY not in out


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"version": "0.5.19"}, 1),
        ({"context_length": None}, 0),
        ({"context_length": None, "max_req_len": CONTEXT}, 0),
        ({"context_length": None, "pool": CONTEXT}, 3),
        ({"context_length": None, "pool": CONTEXT + 9, "speculative_algorithm": "EAGLE"}, 3),
        ({"internal_states": [{}, {"memory_usage": {"token_capacity": SHORT}}]}, 1),
        ({"internal_states": None, "dp_size": 2}, 3),
        ({"max_req_input_len": ENGINE_KEY}, 3),
        ({"internal_states": [{"kvwatch": records.encode(report("prefill", pool=9)).decode()}]}, 1),
    ],
)
def test_a_saved_server_info_is_believed_as_far_as_it_goes(check, changes, status):
    code, out = check(json.dumps([info("prefill", **changes), info("decode")]))

    assert code == status
    assert ENGINE_KEY not in out


def test_a_cut_server_info_is_never_safe(check):
    text = json.dumps([info("decode"), info("prefill"), info("prefill")], indent=1)

    assert check(text[:-40])[0] == 3
