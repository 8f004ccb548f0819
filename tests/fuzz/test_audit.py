"""Request logs: a bad line is counted, and costs no other."""

import contextlib
import csv
import datetime
import io
import json

import pytest
from hypothesis import example
from hypothesis import strategies as st

from kvwatch.audit import fields, report, values
from kvwatch.audit.exposure import Exposure
from kvwatch.audit.scan import scan
from kvwatch.core.messages import InputError
from tests.fuzz import damage
from tests.fuzz.harness import cpu_limit, fuzz, refusing
from tests.unit.audit.test_line_logs import finished

LIMIT = 1000
HEADER = "Time (UTC),request_id,tenant,prompt,status,prompt_tokens"
_TIMES = [
    *("2026-09-01T10:15:00.123+02:00", "01/Sep/2026:10:15:00 +0200", "Tue, 1 Sep 2026 10:15 GMT"),
    *("01.09.2026 10:15", "9/13/2026 10:15:00 AM", "20260901101500", "1788257700.5", "46266.43"),
]


def _json(rid, tokens):
    usage = {"prompt_tokens": tokens, "input_tokens": 3}
    record = {"id": rid, "user": "t", "created": 1788257700, "status": 200, "error": None}
    return json.dumps(record | {"choices": [{"finish_reason": "stop"}], "usage": usage})


def _sglang(form):
    return lambda rid, tokens: finished(form, rid, tokens).replace("x" * 20_000, "x")


FORMATS = {
    "CSV": lambda rid, tokens: f"2026-09-01 10:15,{rid},t,a prompt,200,{tokens}",
    "quoted CSV": lambda rid, tokens: f'"2026-09-01 10:15","{rid}","t","a, ""b""","200","{tokens}"',
    "JSON Lines": _json,
    "SGLang text": _sglang("text"),
    "SGLang JSON": _sglang("json"),
    "wrapped": lambda rid, tokens: json.dumps({"log": _json(rid, tokens), "time": _TIMES[0]}),
}
formats = pytest.mark.parametrize("form", FORMATS)


@pytest.fixture
def audit(tmp_path):
    """Gives the report as JSON, having written it in the other forms too."""

    def audit(form, lines):
        lines = [HEADER] * ("CSV" in form) + lines
        raw = (line if isinstance(line, bytes) else line.encode() for line in lines)
        (tmp_path / "log").write_bytes(b"\n".join(raw) + b"\n")
        with contextlib.closing(Exposure(LIMIT)) as exposure:
            scan(str(tmp_path / "log"), exposure, {})
            exposure.finish()
            report.write_json(exposure, as_json := io.StringIO())
            report.write_csv(exposure, as_csv := io.StringIO())
        result = json.loads(as_json.getvalue())
        assert len(list(csv.reader(as_csv.getvalue().split("\n")[1:-1]))) == result["count"]
        return result | {"ids": [response["request_id"] for response in result["responses"]]}

    return audit


def _bad_lines(form):
    line = FORMATS[form]("bad", 1500).encode()
    broken = damage.spliced(line) | st.integers(0, len(line)).map(lambda at: line[at:])
    if "{" in line.decode() and form != "SGLang text":
        stamp, brace, rest = line.partition(b"{")
        return damage.documents(brace + rest).map(lambda document: stamp + document) | broken
    return broken


BAD_LINES = {form: _bad_lines(form) for form in FORMATS}


@formats
@fuzz(cost=2, data=st.data(), at=st.integers(1, 4))
def test_a_bad_line_loses_no_neighbour(audit, form, data, at):
    good = [FORMATS[form](rid, n) for rid, n in (("s", 5), ("a", 1500), ("t", 7), ("b", 2500))]

    result = audit(form, [*good[:at], data.draw(BAD_LINES[form]), *good[at:]])

    assert [rid for rid in result["ids"] if rid in ("a", "b", "s", "t")] == ["a", "b"]
    assert result["requests"] >= len(good)


@formats
@fuzz(cost=4, data=st.data())
def test_a_record_that_was_cut_or_joined_to_the_next_never_goes_unnoticed(audit, form, data):
    line, short = FORMATS[form]("a", 1500), FORMATS[form]("s", 5)
    # Where the count itself is cut, what is left of a row is another valid row.
    longest = len(line) - 5 if form == "CSV" else len(line) - 1
    cut = data.draw(st.integers(40 * ("SGLang" in form) + 1, longest) | st.just(len(line)))
    next_one = short if cut == len(line) else ""

    result = audit(form, [short, line[:cut] + next_one])

    assert result["ids"] == ["a"] or result["unreadable_lines"]


@formats
@fuzz(cost=8, data=st.data())
def test_a_long_line_takes_linear_time(audit, form, data):
    line = data.draw(damage.stretched(FORMATS[form]("a", 1500), length=100_000))

    with cpu_limit():
        assert audit(form, [line.text, FORMATS[form]("b", 1500)])["requests"]


@fuzz(header=damage.spliced(HEADER.encode(), HEADER.replace(",", ";").encode()), cost=2)
def test_a_damaged_header_is_refused_or_leaves_every_row_counted(audit, header):
    with refusing(InputError):
        result = audit("its own header", [header, *(FORMATS["CSV"](rid, 1500) for rid in "ab")])

        assert result["requests"] + result["unreadable_lines"] >= 2


@fuzz(choices=st.lists(damage.spliced("tenant=account.id"), max_size=2))
def test_a_column_option_is_refused_or_can_be_looked_up(choices):
    with refusing(InputError):
        located = fields.locate([("account", "id")], fields.parse_columns(choices))

        assert all(places == [0] for places in located.values())


@fuzz(written=damage.spliced("1,500", "1.500,00", "1500.0", "1.5e3", '="1500"'))
def test_a_count_is_a_whole_number_or_is_refused_without_being_quoted(written):
    try:
        count = values.count(written)
    except ValueError as error:
        assert "token count" in str(error)
    else:
        assert type(count.value) is int
        assert 0 <= count.least <= count.value <= count.most


@fuzz(count=st.integers(0, 10**12), separator=st.sampled_from(["", *",.' _\xa0\u202f"]))
def test_a_count_survives_any_grouping(count, separator):
    written = f"{count:,}".replace(",", separator)

    read = values.count(written)

    assert read.value == count
    assert (read.least < count) == (written.count(".") == 1 and written.endswith(".000"))


@fuzz(written=damage.spliced(*_TIMES), order=st.sampled_from([None, *values.DateOrder]))
def test_a_time_is_unknown_or_can_be_shown(written, order):
    at = values.moment(written, order)

    assert at is None or datetime.datetime.fromisoformat(at.isoformat()) == at


@fuzz(
    ms=st.integers(10**12, 4 * 10**12),
    write=st.sampled_from(
        [
            lambda at: at.isoformat(),
            lambda at: f"{at:%d/%b/%Y:%H:%M:%S.%f %z}",
            lambda at: f"{at.timestamp():.3f}",
            lambda at: f"{at.timestamp():.3f}".replace(".", ","),
            lambda at: round(at.timestamp() * 1000),
        ]
    ),
)
@example(ms=1788257700123, write=lambda at: "1788257700,123")
@example(ms=2001010112500, write=lambda at: "2001010112.500")
def test_a_time_survives_the_usual_ways_to_write_it(ms, write):
    at = datetime.datetime.fromtimestamp(ms / 1000, datetime.timezone.utc)

    assert values.moment(write(at), None) == at


def test_a_stray_quote_costs_only_its_own_row(audit):
    row = FORMATS["CSV"]
    several_lines = row("c", 1500).replace("a prompt", '"one\ntwo"')
    cut = '2026-09-01 10:15,x,t,"cut of'

    result = audit("CSV", [cut, row("a", 1500), row("b", 5), several_lines, cut, row("d", 1500)])

    assert [(r["request_id"], r["line"]) for r in result["responses"]] == [
        ("a", 3),
        ("c", 5),
        ("d", 8),
    ]
    assert [problem["line"] for problem in result["unreadable_examples"]] == [2, 7]
    assert (result["requests"], result["unreadable_lines"]) == (4, 2)


def test_rows_that_each_reopen_a_quote_take_linear_time(audit):
    with cpu_limit():
        result = audit("CSV", [FORMATS["CSV"]("a", 1500), *['x","y'] * 20_000])

    assert (result["ids"], result["unreadable_lines"]) == (["a"], 20_000)


def test_a_record_with_only_a_lesser_count_hides_no_later_one(audit):
    lesser = _json("s", 5).replace('"prompt_tokens": 5, ', "")

    assert audit("JSON Lines", [lesser, _json("a", 1500)])["ids"] == ["a"]


@pytest.mark.parametrize("at", [0, 1])
def test_a_scrap_that_names_the_count_does_not_make_a_table_of_a_log(audit, at):
    for form in ("JSON Lines", "SGLang text"):
        lines = [FORMATS[form]("a", 1500)]
        lines.insert(at, '"prompt_tokens":')

        assert audit(form, lines)["ids"] == ["a"]


@pytest.mark.parametrize(
    "prompt",
    ["\\'" * 50_000, '), out={"meta_info": {"prompt_tokens": 5}} ', "')" + "(a=1" * 50_000],
    ids=["of quotes", "with a forged count", "with brackets"],
)
def test_a_line_that_ends_inside_its_prompt_is_unreadable_at_once(audit, prompt):
    line = f"[2026-09-01 12:15:00] Finish: obj=GenerateReqInput(text='{prompt}"

    with cpu_limit():
        result = audit("SGLang text", [line, FORMATS["SGLang text"]("a", 1500)])

    assert (result["ids"], result["requests"], result["unreadable_lines"]) == (["a"], 1, 1)


@pytest.mark.parametrize("form", ["SGLang text", "SGLang JSON"])
def test_a_line_that_is_cut_just_after_a_clients_own_count_is_unreadable(audit, form):
    line = FORMATS[form]("a", 1500)

    result = audit(form, [FORMATS[form]("s", 5), line[: line.index("}}") + 2]])

    assert (result["requests"], result["unreadable_lines"]) == (1, 1)


def test_two_lines_that_ran_together_are_unreadable(audit):
    line = FORMATS["SGLang text"]

    result = audit("SGLang text", [line("s", 5), line("a", 1500) + line("t", 5)])

    assert (result["requests"], result["unreadable_lines"]) == (1, 1)
