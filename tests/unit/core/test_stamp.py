from hypothesis import given
from hypothesis import strategies as st

from kvwatch.core import stamp as wire
from kvwatch.core.findings import CROSS_REQUEST, Kind
from kvwatch.core.stamp import Checksum, NoStamp, PromptId, Stamp, Unhashed

u32 = st.integers(0, 2**32 - 1)
rooms = st.integers(-(2**63), 2**64 - 1)
checksums = st.none() | st.builds(Checksum, st.integers(1, 2**32 - 1), st.integers(0, 2**48 - 1))
stamps = st.builds(
    Stamp,
    fault=st.sampled_from([None, *CROSS_REQUEST]),
    prompt=st.builds(PromptId, u32, u32),
    start=u32,
    tokens=u32,
    pages=u32,
    kv=checksums,
    state=checksums,
    full=st.booleans(),
    unhashed=st.none() | st.sampled_from(Unhashed),
    shared_id=st.booleans(),
    refused=st.booleans(),
)
SAMPLE = Stamp(prompt=PromptId(7, 100), start=16, tokens=84, pages=6, kv=Checksum(9, 2**47 + 5))


@given(stamps, rooms)
def test_a_stamp_survives_signed_and_unsigned_rows(stamp, room):
    words = stamp.encode(room)

    assert len(words) == wire.WORDS
    assert all(0 <= word < 2**63 for word in words)
    assert wire.decode(room % 2**64, words) == stamp


def test_version_1_on_the_wire_never_changes():
    words = [
        7696581490539,
        4503599633924096,
        1409286144,
        38654705670,
        36028797018965248,
        0,
        43229523046563840,
    ]

    assert SAMPLE.encode(42) == words
    assert wire.decode(42, words) == SAMPLE


def test_an_empty_row_is_a_peer_without_hooks():
    assert wire.decode(42, [0] * 7) is NoStamp.ABSENT


def test_a_row_that_has_partly_landed_is_torn():
    words = SAMPLE.encode(42)
    for missing in (i for i, word in enumerate(words) if word):
        assert wire.decode(42, [*words[:missing], 0, *words[missing + 1 :]]) is NoStamp.TORN


def test_the_stamp_of_another_room_is_not_accepted():
    assert wire.decode(43, SAMPLE.encode(42)) is NoStamp.TORN


def test_a_later_version_or_another_use_of_the_columns_is_not_misread():
    words = SAMPLE.encode(42)

    assert wire.decode(42, [words[0] + (1 << 16), *words[1:]]) is NoStamp.OTHER_VERSION
    assert wire.decode(42, [-1] * 7) is NoStamp.OTHER_VERSION


@given(st.lists(st.integers(-(2**63), 2**64 - 1), max_size=9))
def test_noise_is_never_a_stamp(words):
    assert isinstance(wire.decode(1, words), NoStamp)


def test_a_fault_that_a_caller_can_cause_travels_as_a_refusal():
    """Released readers take any fault that they do not know for a foreign page."""
    sent = Stamp(prompt=PromptId(1, 9), start=0, tokens=9, pages=9, fault=Kind.MEDIA_COLLISION)

    read = wire.decode(7, sent.encode(7))

    assert (read.fault, read.refused, read.tokens) == (None, True, 0)
