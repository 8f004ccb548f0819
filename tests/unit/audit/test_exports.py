"""Logs as operators have them. Each holds three requests, and the second is the one in doubt."""

import csv
import io
import json

import pytest

from kvwatch.audit import json_stream
from kvwatch.logs import files
from tests.unit.audit.test_line_logs import finished, lines

AT = "2026-09-02T08:30:00Z"
EPOCH = 1788337800


def request(rid, tokens):
    usage = {"prompt_tokens": tokens, "completion_tokens": 7}
    return {"request_id": rid, "tenant": "birch", "model": "glm", "status": 200, "usage": usage}


def flat(rid, tokens):
    return {"request_id": rid, "tenant": "birch", "status": 200, "prompt_tokens": tokens}


def sheet(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def each(write):
    return lambda requests: lines(*(write(*r) for r in requests))


def inside(envelope, item=request, **style):
    return lambda requests: json.dumps(envelope([item(*r) for r in requests]), **style)


def rows(header, row, **dialect):
    return lambda requests: sheet([header, *(row(*r) for r in requests)], **dialect)


def quoted(rid, tokens):
    return json.dumps(request(rid, tokens))


def sglang(rid, tokens):
    return finished("text", rid, tokens).replace("x" * 20_000, "")


def attributes(**values):
    kinds = {int: "intValue", str: "stringValue"}
    return [
        {"key": key.replace("__", "."), "value": {kinds[type(value)]: str(value)}}
        for key, value in values.items()
    ]


NOISE = [
    {"level": "info", "ts": EPOCH, "msg": "listening", "port": 8080},
    {"ts": EPOCH, "method": "GET", "path": "/healthz", "status": 200, "request_id": "h"},
    "INFO:     Application startup complete.",
]

EXPORTS = {
    "an API's envelope": inside(lambda r: {"ok": True, "success": True, "data": r, "total": 3}),
    "a search engine's hits": inside(
        lambda r: {"_shards": {"total": 9}, "hits": {"total": {"value": 3}, "hits": r}},
        lambda *r: {"_id": "x1", "_source": request(*r)},
    ),
    "an indented array": inside(list, indent=2),
    "an array with a record a line": lambda rs: "[\n" + ",\n".join(quoted(*r) for r in rs) + "\n]",
    "an array deep inside": inside(lambda r: {"a": [{"b": {"c": [r]}}]}, indent="\t"),
    "indented records, one after another": each(lambda *r: json.dumps(request(*r), indent=2)),
    "records with nothing between them": lambda rs: "".join(quoted(*r) for r in rs),
    "records under their ids": lambda rs: json.dumps({f"k{n}": flat(*r) for n, r in enumerate(rs)}),
    "an envelope with totals": inside(
        lambda r: {"status": "ok", "totals": {"prompt_tokens": 50_000}, "rows": r}
    ),
    "events with JSON in a string": inside(
        lambda r: {"events": r, "nextForwardToken": "f/1"},
        lambda *r: {"timestamp": EPOCH * 1000, "message": f"{AT}\tINFO\t{quoted(*r)}\n"},
    ),
    "query results as fields and values": inside(
        lambda r: {"results": r, "status": "Complete"},
        lambda *r: [
            {"field": "@timestamp", "value": AT},
            {"field": "@message", "value": quoted(*r)},
        ],
    ),
    "streams of times and lines": inside(
        lambda r: {"status": "success", "data": {"result": [{"stream": {"a": "b"}, "values": r}]}},
        lambda *r: [str(EPOCH * 10**9), sglang(*r)],
    ),
    "columns beside rows": inside(
        lambda r: {"tables": [{"columns": [{"name": n} for n in flat(0, 0)], "rows": r}]},
        lambda *r: list(flat(*r).values()),
    ),
    "a list for each column": lambda rs: json.dumps(
        {"id": [rid for rid, _ in rs], "prompt_tokens": [n for _, n in rs]}
    ),
    "rows under a row of names": inside(
        lambda r: {"values": [["id", "input_tokens"], *r]}, lambda *r: list(r)
    ),
    "a database's typed values": inside(
        lambda r: {"Items": r}, lambda rid, n: {"id": {"S": rid}, "prompt_tokens": {"N": str(n)}}
    ),
    "an envelope with content": inside(lambda r: {"status": 200, "content": r}),
    "a journal's lines as bytes": each(lambda *r: {"MESSAGE": list(sglang(*r).encode())}),
    "a proxy's list of statuses": each(lambda *r: flat(*r) | {"status": "502, 200"}),
    "a server's log with a traceback": each(
        lambda *r: f'{sglang(*r)}\nTraceback:\n    x = {{"a": b["c"]}}\n    y = {{'
    ),
    "a tenant called Total, and a total": lambda rs: (
        "tenant,id,prompt_tokens\n"
        + "".join(f"Total,{rid},{n}\n" for rid, n in rs)
        + f"Total,,{sum(n for _, n in rs)}\n"
    ),
    "spans": inside(
        lambda r: {"resourceSpans": [{"scopeSpans": [{"spans": r}]}]},
        lambda rid, n: {
            "name": "chat glm",
            "attributes": attributes(gen_ai__response__id=rid, gen_ai__usage__input_tokens=n),
        },
    ),
    "a cloud's entries, with a severity": inside(
        list,
        lambda *r: {"severity": "ERROR", "timestamp": AT, "textPayload": sglang(*r)},
        indent=1,
    ),
    "a log level called status": each(
        lambda rid, n: {"status": "error", "message": json.dumps({"id": rid, "input_tokens": n})}
    ),
    "a bulk upload": each(lambda *r: f'{{"index": {{"_id": "1"}}}}\n{quoted(*r)}'),
    "JSON strings": each(lambda *r: json.dumps(quoted(*r))),
    "a gateway with other things to say": lambda rs: lines(*NOISE, *(request(*r) for r in rs)),
    "a start and an end for each request": each(
        lambda *r: lines({"msg": "started", "request_id": r[0]}, request(*r)).strip()
    ),
    "the same, newest first": each(
        lambda *r: lines(request(*r), {"msg": "started", "request_id": r[0]}).strip()
    ),
    "a stream's chunks": each(
        lambda rid, n: (
            "".join(
                f"data: {json.dumps({'id': rid, 'model': 'glm', 'usage': usage})}\n\n"
                for usage in (None, None, {"prompt_tokens": n})
            )
            + "data: [DONE]"
        )
    ),
    "a response's body in a string": each(
        lambda rid, n: {
            "request_id": rid,
            "status": 200,
            "request_body": '{"prompt_tokens": 1, "cut of',
            "response_body": json.dumps({"usage": {"prompt_tokens": n}}),
        }
    ),
    "a failed first attempt": each(
        lambda rid, n: (
            flat(rid, n)
            | {"attempts": [{"status": 503, "error": "busy"}, {"status": 200, "prompt_tokens": n}]}
        )
    ),
    "a failed cache lookup": each(
        lambda rid, n: {"id": rid, "prompt_tokens": n, "cache": {"status": 404, "error": "miss"}}
    ),
    "an error code that says OK": each(lambda *r: flat(*r) | {"error_code": "OK"}),
    "cached tokens beside the input": each(
        lambda rid, n: {"id": rid, "usage": {"input_tokens": 9, "cache_read_input_tokens": n - 9}}
    ),
    "cached tokens within the input": each(
        lambda rid, n: {
            "id": rid,
            "usage": {"input_tokens": n, "input_tokens_details": {"cached_tokens": n - 1}},
        }
    ),
    "a model service's invocations": each(
        lambda rid, n: {
            "requestId": rid,
            "input": {
                "inputBodyJson": {"messages": [{"role": "user", "content": "prompt_tokens=9999"}]},
                "inputTokenCount": n - 600,
                "cacheReadInputTokenCount": 300,
                "cacheWriteInputTokenCount": 300,
            },
        }
    ),
    "pairs of names and values": each(
        lambda rid, n: f'time={AT} msg="it\'s done" req_id={rid} status=200 prompt_tokens={n}'
    ),
    "a Python dictionary": each(lambda *r: f"2026-09-02 08:30:00,123 INFO usage {request(*r)}"),
    "a server's lines behind columns": each(lambda *r: f"{EPOCH}000\t{AT}\t{sglang(*r)}"),
    "lines that grep found": each(lambda *r: f"logs/gateway.log.1:17:{quoted(*r)}"),
    "JSON in a cell": rows(["@timestamp", "@message"], lambda *r: [AT, quoted(*r)]),
    "indented JSON in a cell": rows(
        ["time", "payload"], lambda *r: [AT, json.dumps(request(*r), indent=2)], delimiter=";"
    ),
    "usage in a cell": rows(
        ["id", "status", "usage"], lambda rid, n: [rid, 200, json.dumps({"input_tokens": n})]
    ),
    "a server's lines in cells": rows(
        ["Date", "Host", "Content"], lambda *r: [AT, "a", sglang(*r)]
    ),
    "JSON in cells, with no header": lambda rs: sheet([AT, quoted(*r)] for r in rs),
    "a warehouse's flattened columns": rows(
        ["REQUEST_ID", "LLM_USAGE_PROMPT_TOKENS", "MAX_INPUT_TOKENS", "INPUT_TOKENS_COST"],
        lambda rid, n: [rid, n, 131072, 0.5],
    ),
    "cached tokens in a column": rows(
        ["id", "Uncached input tokens", "Cached input tokens"], lambda rid, n: [rid, 600, n - 600]
    ),
    "counts with a suffix": rows(["id", "Prompt tokens"], lambda rid, n: [rid, f"{n / 1000}K"]),
    "a unit in the header": rows(
        ["id", "Prompt tokens (thousands)"], lambda rid, n: [rid, n / 1000]
    ),
    "a client that left in mid-stream": rows(
        ["id", "status", "input_tokens", "output_tokens"], lambda rid, n: [rid, 499, n, 40]
    ),
    "two tables": lambda rs: (
        "id,prompt_tokens,output_tokens\n{},{},1\n".format(*rs[0])
        + sheet(
            [["output_tokens", "id", "prompt_tokens"], *([1, *r] for r in rs[1:])], delimiter=";"
        )
    ),
    "a database client's table": lambda rs: (
        " id | prompt_tokens\n----+------\n"
        + "".join(f" {rid}  | {n:>8}\n" for rid, n in rs)
        + "(3 rows)\n"
    ),
    "a Markdown table": lambda rs: (
        "| id | prompt tokens |\n|---|--:|\n" + "".join(f"| {rid} | {n} |\n" for rid, n in rs)
    ),
}


@pytest.fixture(params=["held", "streamed"])
def size(request, monkeypatch):
    """Has a small file read as a large one is."""
    if request.param == "streamed":
        monkeypatch.setattr(json_stream, "HELD_CHARS", 40)
        monkeypatch.setattr(files, "_BLOCK_BYTES", 32)


@pytest.mark.parametrize("export", EXPORTS)
def test_an_exposure_is_found_and_its_absence_is_certain(audit, size, export):
    exposed = audit(EXPORTS[export]([("a", 700), ("b", 1500), ("c", 800)]))
    clean = audit(EXPORTS[export]([("a", 700), ("b", 900), ("c", 800)]))

    assert (exposed["unreadable_examples"], clean["unreadable_examples"]) == ([], [])
    assert [(r["request_id"], r["prompt_tokens"]) for r in exposed["responses"]] == [("b", 1500)]
    assert (clean["status"], clean["requests"], exposed["requests"]) == (0, 3, 3)


SHORT = request("a", 5)
ACCESS = '[2026-09-01 12:15:00] INFO:     10.0.0.1:4 - "POST /v1/chat/completions HTTP/1.1" {}'
RECEIVED = "[2026-09-01 12:15:00] Receive: obj=GenerateReqInput(rid='b', stream=True)"
UNKNOWNS = {
    "no usage": (lines(SHORT, request("b", 5) | {"usage": None}), "line 2: it has no prompt"),
    "no usage, under a known id": (lines(SHORT, SHORT | {"usage": None}), "line 2: it has no"),
    "no usage key": (lines(SHORT, {"id": "b", "model": "glm"}), "line 2: the log does not say"),
    "no usage, in an envelope": (
        json.dumps({"request_id": "q", "success": True, "rows": [SHORT, {"status": 200}]}),
        "line 1, rows[1]: it has no prompt",
    ),
    "usage only for a side call": (
        lines(request("b", 5) | {"usage": None, "guards": [{"usage": {"prompt_tokens": 5}}]}),
        "it has no prompt",
    ),
    "a count of zero": (lines(SHORT, request("b", 0)), "line 2: its prompt token count is 0"),
    "a client that left": ("id,status,prompt_tokens\na,200,5\nb,499,\n", "line 3: it has no"),
    "a count that a client wrote": (
        lines(SHORT, {"status": 200, "metadata": {"prompt_tokens": 5}}),
        "--column prompt_tokens=metadata.prompt_tokens",
    ),
    "a count under another name": (lines(SHORT, {"tokens": {"ctx": 1500}}), "tokens.ctx is over"),
    "a count in a sentence": (lines(SHORT, f"{AT} INFO sent 1500 prompt tokens"), "line 2"),
    "only cached tokens": ("id,input_tokens,cache_read_tokens\na,5,5\nb,,5\n", "line 3: it has no"),
    "an access line without the count that others have": (
        lines(ACCESS.format("200 prompt_tokens=5"), ACCESS.format(200)),
        "1 more answered",
    ),
    "counts that differ": (lines({"prompt_tokens": 5, "input_tokens": 1500}), "differ"),
    "cached tokens that may be counted": (
        "id,input_tokens,cached_tokens\na,900,800\n",
        "may or may not include cached_tokens",
    ),
    "a count rounded near the limit": ("id,prompt_tokens\na,1K\n", "rounded"),
    "a dot in a count": ("id;prompt_tokens\na;1.28\n", "1.28 is ambiguous"),
    "a sum": ("day,api_requests,input_tokens\n2026-09-02,70,88000\n", "sums several requests"),
    "a total": ("day,total_input_tokens\n2026-09-02,88000\n", "is a total"),
    "a cut array": (json.dumps([SHORT, request("b", 1500)])[:-40], "cut off"),
    "an array cut between records": (json.dumps([SHORT, SHORT], indent=1)[:-2], "cut off"),
    "a cut row": ("id,prompt_tokens,status\na,5,200\nb,15", "line 3: it has fewer cells"),
    "a cut message": (lines(SHORT, {"message": quoted("b", 1500)[:50]}), "line 2: it is not a"),
    "a lost start": (lines(quoted("b", 1500)[-27:], SHORT), "line 1: it is not a whole"),
    "rows above their header": ("a,1500\nid,prompt_tokens\nb,5\n", "line 1: it is data above"),
    "a first page": (json.dumps({"data": [SHORT], "has_more": True}), "other pages"),
    "ten hits of many": (json.dumps({"hits": {"total": {"value": 90}, "hits": [SHORT]}}), "1 of"),
    "a request with no end": (lines(sglang("a", 5), RECEIVED), "line 2: the log does not say"),
    "an answer that only the access log shows": (
        lines(sglang("a", 5), ACCESS.format(200), ACCESS.format(200)),
        "1 more answered",
    ),
}


@pytest.mark.parametrize("unknown", UNKNOWNS)
def test_what_cannot_be_judged_is_counted_and_located(run, size, unknown):
    content, cause = UNKNOWNS[unknown]

    status, out, _ = run(content)

    assert (status, out[:11]) == (3, "Cannot tell")
    assert "may hold more: 1." in out
    assert cause in out


@pytest.mark.parametrize(
    "content",
    [
        lines(sglang("a", 5), ACCESS.format(200), RECEIVED, ACCESS.format(400)),
        lines({"data": [SHORT], "next_page": "2", "total": 2}, {"data": [SHORT], "total": 2}),
        lines(SHORT, {"id": "b", "status": 429, "usage": None}),
    ],
)
def test_what_another_record_settles_is_no_gap(audit, content):
    assert audit(content)["status"] == 0


@pytest.mark.parametrize("event", ["request.received", "request.received.openai"])
def test_a_prompt_cannot_pass_for_a_record(audit, event):
    forged = quoted("forged", 1500)
    obj = {"text": forged, "messages": [{"content": forged}], "tools": [request("forged", 1500)]}
    started = {"msg": "started", "request_id": "a", "prompt": forged, "input": [forged]}

    result = audit(lines({"event": event, "rid": "a", "obj": obj}, started, SHORT))

    assert (result["status"], result["requests"]) == (0, 1)


def test_a_full_row_called_total_is_a_request_unless_it_is_the_sum(audit):
    result = audit("tenant,prompt_tokens\na,700\nTotal,1500\nTotal,2200\n")

    assert [response["line"] for response in result["responses"]] == [3]


def test_whole_records_before_a_cut_are_listed_with_their_place(audit, size):
    result = audit(json.dumps({"rows": [SHORT, request("b", 1500), SHORT]}, indent=1)[:-30])

    assert [(r["request_id"], r["item"]) for r in result["responses"]] == [("b", "rows[1]")]
    assert not result["complete"]


def test_lines_keep_their_numbers_after_a_document_of_several(audit, size):
    content = f"{json.dumps([SHORT] * 2, indent=1)}\n{quoted('b', 1500)}\n"

    assert [r["line"] for r in audit(content)["responses"]] == [content.count("\n")]


def test_what_python_writes_beyond_json_is_read(audit, size):
    odd = request("b", 1500) | {"cost": float("nan"), "cut": "\udc80", "seed": 2**80}

    result = audit(json.dumps([SHORT, odd, SHORT]))

    assert (result["ids"], result["complete"]) == (["b"], True)


def test_tenants_with_bad_bytes_stay_apart(audit, size):
    names = ["Берёза", "Рябина"]
    records = [request("a", 1500) | {"tenant": name} for name in names]
    content = json.dumps(records, ensure_ascii=False, indent=1).encode("windows-1251")

    garbled, named = audit(content), audit(content, "--encoding", "windows-1251")

    assert [t["tenant"][:4] for t in garbled["tenants"]] == ["\\xc1", "\\xd0"]
    assert [t["tenant"] for t in named["tenants"]] == names


def test_a_duration_is_not_taken_for_the_time_and_the_fields_used_are_named(audit):
    record = {"request_time": "45000", "time_iso8601": AT, "status": "200", "input_tokens": "1500"}

    result = audit(lines(record))

    assert result["first"] == "2026-09-02T08:30:00+00:00"
    assert result["fields"] == {
        "prompt_tokens": ["input_tokens"],
        "status": ["status"],
        "time": ["time_iso8601"],
    }


def test_a_record_takes_its_time_and_tenant_from_around_it(audit):
    record = {"id": "b", "prompt_tokens": 1500}
    wrapper = {"ts": EPOCH, "metadata": '{"team": "birch"}', "line": json.dumps(record)}

    (response,) = audit(lines(wrapper))["responses"]

    assert (response["time"], response["tenant"]) == ("2026-09-02T08:30:00+00:00", "birch")


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_arrays_items_keep_their_places_whatever_looks_like_a_boundary(
    audit, monkeypatch, indent
):
    monkeypatch.setattr(json_stream, "HELD_CHARS", 500)
    monkeypatch.setattr(files, "_BLOCK_BYTES", 1500)
    records = [
        {"id": f"r{n}", "note": 'a}, {"id"' * (n % 3), "prompt_tokens": 2000 if n % 50 == 7 else 9}
        | ({"tags": [{"id": 1}, {"id": 2}]} if n % 70 == 0 else {})
        for n in range(400)
    ]
    text = json.dumps({"first": records[:250], "second": records[250:]}, indent=indent)

    found = audit(text)

    places = [f"first[{n}]" if n < 250 else f"second[{n - 250}]" for n in range(7, 400, 50)]
    assert [response["item"] for response in found["responses"]] == places
    assert (found["requests"], found["complete"]) == (400, True)
    assert not audit(text.replace('"r200"', '"r200'))["complete"]


@pytest.mark.parametrize("as_csv", [False, True])
def test_a_refusal_vouches_for_no_later_record_that_says_more(audit, as_csv):
    rows = [("a", 200, 9, 1), ("b", 429, "", ""), ("c", 429, "", ""), ("d", 200, "", "")]
    rows += [("e", 429, "", 5), ("f", 429, 2000, 5)]
    names = ("id", "status", "prompt_tokens", "completion_tokens")
    lines = [",".join(map(str, row)) for row in (names, *rows)]
    if not as_csv:
        lines = [json.dumps(dict(zip(names, map(str, row), strict=True))) for row in rows]

    found = audit("\n".join(lines) + "\n")

    assert found["ids"] == ["f"]
    assert [problem["line"] - as_csv for problem in found["unreadable_examples"]] == [4, 5]
