import gzip
import json

import pytest

from kvwatch.audit import exposure
from tests.unit.wrapping import FORMS

_FORGERY = "'}, out={'meta_info': {'prompt_tokens': %d, \"prompt_tokens\": %d, secret \\"


def finished(form, rid, tokens, reason="length"):
    """A line of `--log-requests`, for a client who tries to forge its count."""
    claimed = 5 if tokens > 1000 else 5000
    obj = {
        "rid": rid,
        "text": _FORGERY % (claimed, claimed) + "x" * 20_000,
        "input_ids": [1, 2, 3],
        "sampling_params": {"custom_params": {"prompt_tokens": claimed, "error": "x"}},
    }
    headers = {"x-tenant-id": f"tenant-{rid}"}
    meta = {"id": rid, "finish_reason": {"type": reason}, "prompt_tokens": tokens}
    out = {"text": "a secret", "meta_info": meta | {"response_sent_to_client_ts": 1788257700.0}}
    if form == "json":
        event = {"timestamp": "2026-09-01T12:15:00.1", "event": "request.finished", "rid": rid}
        text = json.dumps(event | {"obj": obj, "headers": headers, "out": out})
    else:
        fields = ", ".join(f"{name}={value!r}" for name, value in obj.items())
        text = f"Finish: obj=GenerateReqInput({fields}), headers={headers}, out={out}"
    return f"[2026-09-01 12:15:00] {text}"


def server_log(form):
    return [
        "A warning, with no time before it",
        '[2026-09-01 12:14:00] {"event": "request.received", "rid": "a", "obj": {"text": "s"}}',
        finished(form, "a", 1503),
        '[2026-09-01 12:15:00] INFO:     127.0.0.1:4 - "POST /generate HTTP/1.1" 200 OK',
        finished(form, "b", 700),
        finished(form, "c", 1503, "abort"),
    ]


@pytest.mark.parametrize("wrapping", FORMS)
@pytest.mark.parametrize("form", ["text", "json"])
def test_sglangs_own_log_is_read_in_every_form_and_no_prompt_forges_it(audit, form, wrapping):
    result = audit(FORMS[wrapping](server_log(form)))

    (response,) = result["responses"]
    assert (response["request_id"], response["tenant"]) == ("a", "tenant-a")
    assert (response["prompt_tokens"], response["time"]) == (1503, "2026-09-01T10:15:00+00:00")
    assert (result["requests"], result["failed_over_limit"], result["unreadable_lines"]) == (
        3,
        1,
        0,
    )
    assert "secret" not in repr(result)


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_line_that_a_collector_cut_off_is_counted(audit, form):
    result = audit(FORMS["plain"]([finished(form, "a", 1503)[:9000], finished(form, "b", 7)]))

    assert (result["count"], result["requests"], result["unreadable_lines"]) == (0, 1, 1)


def lines(*records):
    return "".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in records)


@pytest.mark.parametrize(
    "record",
    [
        {"id": "r", "user": "t", "usage": {"prompt_tokens": 2000}},
        {"id": "r", "user": {"id": "t"}, "usage": {"input_tokens": "2,000"}, "error": None},
        {"request_id": "r", "tenant": "t", "response": {"usage": {"promptTokens": 2000}}},
        {
            "id": "r",
            "metadata": {"tenant_id": "t", "error": "x"},
            "gen_ai.usage.input_tokens": 2000,
        },
        {"id": "r", "org": "t", "message": "finished", "prompt_tokens": 2000},
        {"id": "r", "org": "t", "body": '{"prompt_tokens": 1}', "usage": {"prompt_tokens": 2000}},
        {"log": json.dumps({"id": "r", "user": "t", "usage": {"prompt_tokens": 2000}})},
    ],
)
def test_usage_is_found_wherever_a_gateway_puts_it(audit, record):
    result = audit(lines({"usage": {"prompt_tokens": 5}}, record, {"usage": {"prompt_tokens": 6}}))

    assert [(r["request_id"], r["tenant"], r["prompt_tokens"]) for r in result["responses"]] == [
        ("r", "t", 2000)
    ]
    assert (result["requests"], result["unreadable_lines"]) == (3, 0)


def test_failures_are_left_out_and_what_cannot_be_judged_is_counted(audit):
    usage = {"usage": {"prompt_tokens": 2000}}

    result = audit(
        lines(
            {"id": "ok", "choices": [{"finish_reason": "stop"}], **usage},
            {"id": "aborted", "choices": [{"finish_reason": "abort"}], **usage},
            {"id": "error", "error": {"message": "a secret"}, **usage},
            {"id": "refused", "status": 429},
            {"level": "info", "started": True},
            "",
            {"id": "streamed", "status": 200, "usage": None},
            '{"id": "cut", "usage": {"prompt_to',
            "a secret",
            "{" + '"a":{' * 100_000,
        )
    )

    assert (result["ids"], result["requests"], result["failed_over_limit"]) == (["ok"], 4, 2)
    assert sorted(problem["line"] for problem in result["unreadable_examples"]) == [7, 8, 9, 10]
    assert "secret" not in repr(result)


def test_a_nested_field_can_be_named(audit):
    record = {"a": {"n": 5}, "b": {"n": 2000}, "who": {"is": "Acme"}}
    options = ["--column", "prompt_tokens=b.n", "--column", "tenant=who.is"]

    assert audit(lines(record, record), *options)["tenants"] == [{"tenant": "Acme", "count": 2}]


def test_what_precedes_the_damage_in_a_gzip_file_is_kept(audit):
    whole = gzip.compress(lines(*({"id": n, "prompt_tokens": 2000} for n in range(900))).encode())

    result = audit(whole[: len(whole) // 2])

    assert 300 < result["count"] < 900
    assert "its rest is lost" in repr(result["notes"])


def test_the_tenant_list_is_bounded_and_no_response_is_lost(audit, run, monkeypatch):
    monkeypatch.setattr(exposure, "MAX_TENANTS", 3)
    content = lines(*({"tenant": n, "prompt_tokens": 2000} for n in range(250)))

    result = audit(content)

    assert [response["tenant"] for response in result["responses"]] == list(map(str, range(250)))
    assert [tenant["count"] for tenant in result["tenants"]] == [247, 1, 1, 1]
    assert "The tables stop at 200 rows" in run(content)[1]
