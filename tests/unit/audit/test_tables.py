import csv
import io
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

ROWS = [
    ["Time (UTC)", "Request ID", "Customer", "HTTP status", "Prompt tokens", "Prompt"],
    ["2026-09-03 08:00:00", "a", "Müller; Söhne, KG", "200", "1001", 'a "secret"\nplan'],
    ["2026-08-27 10:15:00", "b", "Acme", "200", "5000", "a secret"],
    ["2026-09-04 08:00:00", "c", "Acme", "200", "1000", "a secret"],
    ["2026-09-05 08:00:00", "d", "Acme", "500", "5000", "a secret"],
    ["2026-09-06 08:00:00", "e", "Acme", "429", "", "a secret"],
    ["2026-09-07 08:00:00", "f", "Acme", "200", "12", "a secret"],
]


def table(rows=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        table(),
        table(delimiter=";").encode(),
        table(delimiter="\t").encode("utf-16"),
        table(delimiter="|", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
        "sep=;\n" + table(delimiter=";"),
        table([["Usage, by request"], [], *ROWS[:3], [""] * 6, *ROWS[3:]]),
        table([*ROWS[:3], ROWS[0], *ROWS[3:], ["Total", "", "", "", "12013", ""]]),
        table([[*row, ""] for row in ROWS]),
        table([row[::-1] for row in ROWS]),
    ],
    ids=range(9),
)
def test_an_export_is_read_however_it_was_saved(audit, content):
    result = audit(content)

    assert result["ids"] == ["a", "b"]
    assert (result["first"], result["last"]) == ("2026-08-27T10:15:00", "2026-09-03T08:00:00")
    assert {t["tenant"]: t["count"] for t in result["tenants"]} == {
        "Müller; Söhne, KG": 1,
        "Acme": 1,
    }
    assert (result["requests"], result["failed_over_limit"], result["at_limit"]) == (6, 1, 1)
    assert result["unreadable_lines"] == 0


@pytest.mark.parametrize("output", [[], ["--json"], ["--csv"]])
def test_every_output_says_what_this_means_and_holds_no_prompt(run, output):
    status, out, err = run(table([*ROWS, ["", "g", "", "200", "a secret", ""]]), *output)

    assert status == 1
    assert "may have held other customers' data" in out + err
    assert "Logs cannot show" in out + err
    assert "line 9: its prompt token count is not a whole number" in out + err
    assert "secret" not in out + err


def test_a_column_of_user_messages_is_not_taken_for_the_tenant(audit):
    assert "secret" not in repr(audit("user,assistant,prompt_tokens\na secret,sure,2000\n"))


def test_columns_can_be_named(audit, run):
    content = "n,who,date,time,prompt_tokens\n2000,Acme,01/09/2026,10:15,3\n"
    options = ["--column", "prompt_tokens=n", "--column", "tenant=Who", "--date-order", "dmy"]

    (response,) = audit(content, *options)["responses"]

    assert (response["tenant"], response["time"]) == ("Acme", "2026-09-01T10:15:00")
    assert response["outcome"] == "unknown"
    assert audit(content, *options[:4])["first"] is None
    assert "has no column 'org'" in run(content, "--column", "tenant=org")[2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,size\n1,2000\n", "--column prompt_tokens=NAME"),
        ("prompt_tokens,Prompt_Tokens\n1,2000\n", "two columns"),
        ("id,prompt_tokens\n", "no request"),
        ("", "no request"),
    ],
)
def test_a_file_that_shows_nothing_is_an_error_and_not_a_clean_result(run, content, cause):
    status, out, err = run(content)

    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("damaged", "kept"), [("x,Smith, 5,2000\n", []), ('x,"open,1\ny,b,2000\nz,"c",1\n', ["y"])]
)
def test_damaged_rows_are_counted_and_the_rest_is_read(audit, damaged, kept):
    result = audit(f"id,tenant,prompt_tokens\n{damaged}last,a,2000\n")

    assert (result["ids"], result["unreadable_lines"]) == ([*kept, "last"], 1)
    assert result["unreadable_examples"][0]["line"] == 2


def test_no_hit_with_unread_lines_is_not_called_clean(run):
    status, out, _ = run("id,prompt_tokens\na,5\nb,700.000\n")

    assert status == 3
    assert out.startswith("Cannot tell")
    assert "line 3: its token count 700.000 is ambiguous" in out


def test_csv_output_keeps_names_as_text(run):
    names = ["=cmd()", "@x", "+1", 'a,"b"', "می\u200cرود", "\x1b[2J"]

    out = run(table([["tenant", "prompt_tokens"], *([name, 2000] for name in names)]), "--csv")[1]

    assert [row["tenant"] for row in csv.DictReader(io.StringIO(out))] == [
        *("'=cmd()", "'@x", "'+1", 'a,"b"', "می\u200cرود", "\ufffd[2J")
    ]


def test_csv_output_is_utf_8_in_any_locale(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))

    run(table([["tenant", "prompt_tokens"], ["Müller", 2000]]), "--csv")

    out.flush()
    assert "Müller".encode() in out.buffer.getvalue()


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.integers(998, 1002), st.sampled_from([200, 500]), st.text('ab,;"\n 0', max_size=8)
        ),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_exactly_the_long_successful_rows_are_listed(audit, rows, delimiter):
    header = ["id", "input_tokens", "status", "text"]

    result = audit(table([header, *([n, *row] for n, row in enumerate(rows))], delimiter=delimiter))

    assert result["ids"] == [str(n) for n, r in enumerate(rows) if r[0] > 1000 and r[1] == 200]
    assert (result["requests"], result["unreadable_lines"]) == (len(rows), 0)
