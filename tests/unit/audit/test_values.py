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
    assert values.count(written).value == 1_048_500


@pytest.mark.parametrize(
    "written",
    [None, "", "n/a", "681.28", "1.5", 1.125, "-5", "12x", True, "1,2,3", "9" * 5000, {}],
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
    ("written", "unit", "expected"),
    [
        ("700.000", 1, (700_000, 700, 700_000)),
        ("900K", 1, (900_000, 899_001, 900_999)),
        ("1,05M", 1, (1_050_000, 1_040_001, 1_059_999)),
        ("6.81E+05", 1, (681_000, 680_001, 681_999)),
        ("1.5", 1000, (1500, 1401, 1599)),
    ],
)
def test_an_inexact_count_is_a_range(written, unit, expected):
    assert values.count(written, unit)[:3] == expected


@pytest.mark.parametrize(
    ("statuses", "others", "expected"),
    [
        ([200], {}, "succeeded"),
        (["200 OK"], {"errors": ["", "OK", 0]}, "succeeded"),
        (["Success"], {"errors": [False]}, "succeeded"),
        ([], {"finish_reason": "length"}, "succeeded"),
        ([], {"finish_reason": "abort"}, "failed"),
        ([200], {"finish_reason": "abort", "sent": 0}, "failed"),
        ([200], {"finish_reason": "abort", "sent": 9}, "interrupted"),
        ([200], {"errors": ["upstream reset"]}, "unknown"),
        ([499], {}, "unknown"),
        ([499], {"sent": 0}, "failed"),
        ([499], {"sent": 9}, "interrupted"),
        ([502], {"sent": 9}, "interrupted"),
        ([502], {"sent": 9, "is_streamed": False}, "failed"),
        (["error", 200], {}, "unknown"),
        (["503.0"], {}, "failed"),
        ([False], {}, "failed"),
        ([], {"errors": [{}]}, "unknown"),
        (["archived"], {}, "unknown"),
    ],
)
def test_a_request_has_failed_only_if_no_token_reached_the_client(statuses, others, expected):
    assert values.outcome(statuses, **others).value == expected
