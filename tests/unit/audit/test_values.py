import pytest

from kvwatch.audit import values
from kvwatch.audit.values import DateOrder


@pytest.mark.parametrize(
    "written",
    [
        *(1048500, 1048500.0, "1048500", " 1048500 ", "+1048500", "'1048500", '="1048500"'),
        *("1,048,500", "1.048.500", "1 048 500", "1\xa0048\xa0500", "1'048'500", "10,48,500"),
        *("1048500.00", "1048500,0", "1,048,500.00", "1.048.500,00", "1.0485E+06"),
    ],
)
def test_a_count_is_read_however_it_is_written(written):
    assert values.count(written) == 1_048_500


@pytest.mark.parametrize(
    "written",
    [None, "", "n/a", "700.000", "1.5", 1.125, "-5", "12k", True, "1,2,3", "9" * 5000, {}],
)
def test_a_count_that_is_missing_or_unclear_is_refused(written):
    with pytest.raises(ValueError, match="token count"):
        values.count(written)


@pytest.mark.parametrize(
    ("written", "order", "expected"),
    [
        ("2026-09-01T10:15:00Z", None, "2026-09-01T10:15:00+00:00"),
        ("2026-09-01T12:15:00.000000000+02:00", None, "2026-09-01T10:15:00+00:00"),
        ("2026-09-01 10:15:00 UTC", None, "2026-09-01T10:15:00+00:00"),
        ("2026/09/01 10:15", DateOrder.DAY_FIRST, "2026-09-01T10:15:00"),
        (1788257700, None, "2026-09-01T10:15:00+00:00"),
        ("1788257700000", None, "2026-09-01T10:15:00+00:00"),
        (1788257700 * 10**9, None, "2026-09-01T10:15:00+00:00"),
        ("46266.4270833333", None, "2026-09-01T10:15:00"),
        ("46266.25", None, "2026-09-01T06:00:00"),
        ("[01/Sep/2026:10:15:00 +0000]", None, "2026-09-01T10:15:00+00:00"),
        ("Sep 1, 2026 10:15 AM", None, "2026-09-01T10:15:00"),
        ("01.09.2026 10:15", None, "2026-09-01T10:15:00"),
        ("27/08/2026 10:15", None, "2026-08-27T10:15:00"),
        ("01/09/2026 10:15", DateOrder.DAY_FIRST, "2026-09-01T10:15:00"),
        ("01/09/2026 10:15", DateOrder.MONTH_FIRST, "2026-01-09T10:15:00"),
        *((unclear, None, None) for unclear in ("01/09/2026", "10:15", "Sep 1", "soon", 0.35)),
        *((unclear, None, None) for unclear in ("2026-09-01 10:15 CST", "0001-01-01T00:00+05:00")),
    ],
)
def test_a_time_is_read_or_else_left_unknown(written, order, expected):
    at = values.moment(written, order)

    assert (at and at.isoformat()) == expected


@pytest.mark.parametrize(
    ("status", "error", "finish_reason", "expected"),
    [
        (200, None, None, "succeeded"),
        ("200 OK", "", None, "succeeded"),
        ("Success", False, None, "succeeded"),
        (None, None, "length", "succeeded"),
        (200, None, "abort", "failed"),
        (200, "upstream reset", None, "failed"),
        ("503.0", None, None, "failed"),
        (False, None, None, "failed"),
        (None, {}, None, "unknown"),
        ("archived", None, None, "unknown"),
    ],
)
def test_outcomes(status, error, finish_reason, expected):
    assert values.outcome(status, error, finish_reason).value == expected
