import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvwatch.core.findings import Kind
from kvwatch.core.stamp import Checksum, PromptId, Stamp
from kvwatch.detectors.handoff import rules
from kvwatch.detectors.handoff.rules import Reservation
from kvwatch.detectors.interface import Violation

PROMPT = PromptId(1, 100)
RESERVED = Reservation(handoff_id=5, prompt=PROMPT, start=0, tokens=100, page_size=16)
WHOLE = Stamp(prompt=PROMPT, start=0, tokens=100, pages=7)


def test_the_incident_is_reported_as_reserved_against_written():
    reserved = dataclasses.replace(RESERVED, tokens=700_000, page_size=64)

    violation = rules.unwritten(reserved, dataclasses.replace(WHOLE, tokens=1, pages=1))

    assert violation.kind is Kind.UNWRITTEN_PAGES
    assert violation.counts == {
        "reserved_tokens": 700_000,
        "written_tokens": 1,
        "reserved_pages": 10_938,
        "written_pages": 1,
        "unwritten_pages": 10_938,
    }


@given(
    page_size=st.sampled_from([1, 4, 16]),
    cached_pages=st.integers(0, 3),
    sent_from=st.integers(0, 50),
    tokens=st.tuples(st.integers(0, 70), st.integers(0, 70)),
)
def test_unwritten_pages_are_those_that_lack_a_token(page_size, cached_pages, sent_from, tokens):
    start = cached_pages * page_size
    reserved = Reservation(
        handoff_id=5, prompt=PROMPT, start=start, tokens=tokens[0], page_size=page_size
    )
    stamp = Stamp(prompt=PROMPT, start=sent_from, tokens=tokens[1], pages=0)
    missing = {*range(start, start + tokens[0])} - {*range(sent_from, sent_from + tokens[1])}

    violation = rules.unwritten(reserved, stamp)

    found = violation.counts["unwritten_pages"] if violation else 0
    assert found == len({position // page_size for position in missing})
    runs = violation.pages.runs if violation else ()
    drawn = {page for first, end in runs for page in range(first, end)}
    assert drawn == {position // page_size - cached_pages for position in missing}


def test_a_shortfall_inside_the_last_page_counts():
    violation = rules.unwritten(RESERVED, dataclasses.replace(WHOLE, tokens=99))

    assert violation.counts["unwritten_pages"] == 1


def test_a_healthy_handoff_raises_nothing():
    assert rules.unwritten(RESERVED, WHOLE) is None
    assert rules.other_prompt(RESERVED, WHOLE) is None
    assert rules.other_request(RESERVED, 5) is None
    assert rules.other_bytes(Checksum(1, 2), Checksum(1, 2)) is None


def test_only_checksums_of_one_layout_are_compared():
    assert rules.other_bytes(Checksum(1, 2), Checksum(1, 3)).kind is Kind.CHECKSUM_MISMATCH
    assert rules.other_bytes(Checksum(1, 2), Checksum(9, 3)) is None


def test_a_row_of_another_room_is_a_mismatch_but_its_sign_is_not():
    assert rules.other_request(RESERVED, 6).kind is Kind.REQUEST_MISMATCH
    assert rules.other_request(dataclasses.replace(RESERVED, handoff_id=2**64 - 1), -1) is None


def test_different_prompts_are_a_mispairing_unless_decode_asked_for_a_recompute():
    other = dataclasses.replace(WHOLE, prompt=PromptId(2, 100))

    assert rules.other_prompt(RESERVED, other).kind is Kind.MISPAIRED_REQUEST
    assert rules.other_prompt(dataclasses.replace(RESERVED, prompt=None), other) is None


@pytest.mark.parametrize(
    ("decode", "prefill", "kind"),
    [
        ({}, {}, Kind.UNWRITTEN_PAGES),
        ({"shared_id": True}, {}, Kind.MISPAIRED_REQUEST),
        ({}, {"shared_id": True}, Kind.MISPAIRED_REQUEST),
        ({}, {"refused": True}, Kind.MISPAIRED_REQUEST),
    ],
)
def test_what_a_caller_can_cause_is_not_held_against_the_deployment(decode, prefill, kind):
    violation = rules.reattribute(
        Violation(Kind.UNWRITTEN_PAGES, "short"),
        dataclasses.replace(RESERVED, **decode),
        dataclasses.replace(WHOLE, **prefill),
    )

    assert violation.kind is kind
