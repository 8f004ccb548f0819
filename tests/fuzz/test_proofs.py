"""The stamp, probe tokens and markers: nothing damaged is taken for valid."""

import json
import struct
import zlib
from types import SimpleNamespace

from hypothesis import example
from hypothesis import strategies as st

from kvwatch.core import markers, probe_tokens
from kvwatch.core import stamp as wire
from kvwatch.core.findings import MAX_RUNS, PageMap
from kvwatch.core.messages import printable
from kvwatch.engine_hooks.runtime.http_middleware import DisabledModelMiddleware
from kvwatch.engine_hooks.sglang.front_ends import ROUTES
from tests.fuzz import damage
from tests.fuzz.harness import fuzz
from tests.fuzz.samples import NOW
from tests.unit.core.test_stamp import rooms, stamps
from tests.unit.samples import MODEL

KEY = bytes(range(32))
DIGEST = probe_tokens.digest([1, 2, 3])
TOKEN = probe_tokens.sign(KEY, MODEL, DIGEST, 2 * NOW)
MARKER = markers.Marker.make(KEY, int(NOW), 7)
_words = st.integers(0, wire.WORDS - 1)


@fuzz(stamp=stamps, room=rooms, flips=st.sets(st.tuples(_words, st.integers(0, 63)), min_size=1))
def test_a_stamp_with_flipped_bits_is_no_stamp(stamp, room, flips):
    words = stamp.encode(room)
    for word, bit in flips:
        words[word] ^= 1 << bit

    assert isinstance(wire.decode(room, words), wire.NoStamp)


@fuzz(old=stamps, new=stamps, room=rooms, landed=st.sets(_words), was_empty=st.booleans())
def test_a_row_that_is_half_overwritten_is_one_stamp_or_none(old, new, room, landed, was_empty):
    before, after = [0] * wire.WORDS if was_empty else old.encode(room + 1), new.encode(room)
    row = [(after if at in landed else before)[at] for at in range(wire.WORDS)]

    read = wire.decode(room, row)

    assert read == new if row == after else isinstance(read, wire.NoStamp)


@fuzz(head=st.sampled_from([b"kw\1", b"kw\2", bytes(7)]), rest=st.binary(min_size=45, max_size=45))
@example(head=bytes(7), rest=b"\1" * 45)
def test_a_sealed_row_is_a_stamp_only_at_this_version(head, rest):
    body = (head + rest)[:45]
    raw = body + struct.pack("<I", zlib.crc32(bytes(8) + body))

    read = wire.decode(0, [int.from_bytes(raw[at : at + 7], "little") for at in range(0, 49, 7)])

    assert isinstance(read, wire.Stamp) == (head == b"kw\1")
    if isinstance(read, wire.Stamp):
        assert wire.decode(0, read.encode(0)) == read


@fuzz(request_id=damage.spliced(TOKEN) | damage.texts)
def test_only_the_signed_text_is_a_token(request_id):
    assert (probe_tokens.read(request_id, KEY, MODEL, NOW) is not None) == (request_id == TOKEN)


@fuzz(at=st.sampled_from(range(len(TOKEN))), digit=st.sampled_from("0123456789abcdef"))
def test_a_token_with_another_digit_is_no_token(at, digit):
    read = probe_tokens.read(TOKEN[:at] + digit + TOKEN[at + 1 :], KEY, MODEL, NOW)

    assert (read is not None) == (TOKEN[at] == digit)


@fuzz(
    model=damage.texts,
    key=st.binary(min_size=1),
    age_s=st.integers(0, 2 * probe_tokens.VALID_FOR_S),
)
def test_a_token_holds_for_its_model_and_key_until_it_expires(model, key, age_s):
    signed = probe_tokens.sign(key, model, DIGEST, NOW)

    read = probe_tokens.read(signed, key, model, NOW + age_s)

    valid = probe_tokens.ProbeToken(NOW + probe_tokens.VALID_FOR_S, DIGEST)
    assert read == (valid if age_s <= probe_tokens.VALID_FOR_S else None)
    assert probe_tokens.read(signed, key, f"{model} ", NOW) is None
    assert probe_tokens.read(signed, key + b"\1", model, NOW) is None


@fuzz(body=damage.json_bytes({"rid": TOKEN, "text": "a prompt", "input_ids": [1]}))
@example(body=json.dumps({"rid": TOKEN}).encode())
def test_the_middleware_opens_only_to_a_body_with_the_token(body):
    middleware = DisabledModelMiddleware(None, SimpleNamespace(key=KEY, model=MODEL), ROUTES)

    as_written = [f'"rid":{space}"{TOKEN}"'.encode() for space in ("", " ")]
    assert middleware._has_probe_token(body) == any(field in body for field in as_written)


@fuzz(text=damage.spliced(f"The code is {MARKER.text}. So {' '.join(MARKER.words[::-1])}"))
def test_a_marker_is_found_exactly_when_all_its_letters_are_there(text):
    is_whole = "".join(MARKER.words) in markers.letters(text)

    assert markers.live_in(text, KEY, NOW) == ({MARKER} if is_whole else set())


@fuzz(
    changes=st.dictionaries(st.integers(0, 11), st.sampled_from(markers.WORDS), max_size=2),
    around=st.lists(st.sampled_from(markers.WORDS) | damage.texts, min_size=2, max_size=2),
    age_s=st.integers(-2 * markers.CLOCK_SKEW_S, 2 * markers.LIVE_FOR_S),
)
def test_a_marker_with_another_word_or_of_another_hour_is_not_live(changes, around, age_s):
    words = tuple(changes.get(at, word) for at, word in enumerate(MARKER.words))

    found = markers.live_in(" ".join(words).join(around), KEY, NOW + age_s)

    is_live = words == MARKER.words and -markers.CLOCK_SKEW_S <= age_s <= markers.LIVE_FOR_S
    assert found == ({MARKER} if is_live else set())


@fuzz(bits=st.binary(max_size=120))
def test_a_page_map_covers_every_faulty_page_and_is_exact_while_it_has_room(bits):
    faulty = [page for page in range(8 * len(bits)) if bits[page // 8] >> page % 8 & 1]

    runs = PageMap.of(8 * len(bits), faulty).runs

    covered = [page for first, end in runs for page in range(first, end)]
    assert covered == sorted({*covered, *faulty})
    assert len(runs) == MAX_RUNS or (len(runs) < MAX_RUNS and covered == faulty)


@fuzz(text=damage.spliced("acme/model@v1"))
def test_printable_text_is_one_short_line_that_any_sink_takes(text):
    shown = printable(text)

    assert len(shown) == min(len(text), 200)
    assert len(shown.encode().decode().splitlines()) <= 1
    assert not {"\0", "\x1b", "\u202e"} & set(shown)
    assert printable(shown) == shown
