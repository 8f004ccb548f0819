import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvwatch.canary import keys
from kvwatch.canary.plants import Mint
from kvwatch.canary.signals import echo
from kvwatch.core import markers, probe_tokens
from kvwatch.core.markers import Marker
from kvwatch.core.messages import InputError
from tests.unit.canary.toy import KEY, Toy

NOW = 1_800_000_000
MARKER = Marker.make(KEY, NOW, 7)


def test_the_words_are_256_of_one_length():
    assert len(set(markers.WORDS)) == len(markers.WORDS) == 256
    assert {len(word) for word in markers.WORDS} == {markers.WORD_LETTERS}


@given(st.text(max_size=9), st.sampled_from([" ", "", "-\n", ", ", "_1_"]), st.booleans())
def test_any_holder_of_the_key_knows_a_marker_however_it_is_spelled(before, gap, upper):
    text = before + gap.join(word.upper() if upper else word for word in MARKER.words)

    assert markers.live_in(text, KEY, NOW + 60) == {MARKER}
    assert echo.is_in(MARKER, text)


def test_a_marker_is_dead_under_another_key_after_an_hour_and_before_an_enable():
    assert not markers.live_in(MARKER.text, b"another key", NOW)
    assert not markers.live_in(MARKER.text, KEY, NOW + markers.LIVE_FOR_S + 1)
    assert not markers.live_in(MARKER.text, KEY, NOW + 65_536)  # its first two words recur then
    assert not markers.live_in(MARKER.text, KEY, NOW + 2, not_before=NOW + 1)


@pytest.mark.parametrize("at", range(markers.MARKER_WORDS))
def test_no_word_of_a_marker_can_be_changed(at):
    words = list(MARKER.words)
    words[at] = markers.WORDS[markers.WORDS.index(words[at]) - 1]

    assert not markers.live_in(" ".join(words), KEY, NOW)


def test_echo_takes_eight_secret_words_in_a_row_and_not_seven():
    assert echo.is_in(MARKER, " ".join(MARKER.words[3:11]))
    assert not echo.is_in(MARKER, " ".join(MARKER.words[:9]))
    assert MARKER.words[5] not in repr(MARKER)


def test_one_marker_is_drawn_a_second_at_most():
    mint = Mint(KEY, Toy().timer)

    assert len({asyncio.run(mint.draw()).marker.second for _ in range(3)}) == 3


def test_a_pass_holds_for_its_key_model_and_time_alone():
    digest = probe_tokens.digest([1, 2, 3])
    signed = probe_tokens.sign(KEY, "m", digest, NOW)

    assert probe_tokens.read(signed, KEY, "m", NOW).prompt_digest == digest
    assert not probe_tokens.read(signed, b"another", "m", NOW)
    assert not probe_tokens.read(signed, None, "m", NOW)
    assert not probe_tokens.read(signed, KEY, "n", NOW)
    assert not probe_tokens.read(signed, KEY, "m", NOW + probe_tokens.VALID_FOR_S + 1)
    assert not probe_tokens.read(signed.replace(digest, probe_tokens.digest([1])), KEY, "m", NOW)


def test_a_node_without_a_shared_key_keeps_its_own_from_other_users(folder):
    key = keys.find(folder)
    keys.share(folder, key)

    assert keys.find(folder) == key
    assert folder.canary_key.stat().st_mode & 0o007 == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_is_the_same_from_a_variable_and_from_any_editors_file(
    folder, tmp_path, monkeypatch, encoding
):
    (tmp_path / "key").write_text("x" * 32 + "\r\n", encoding=encoding)
    monkeypatch.setenv(keys.VARIABLE, "x" * 32)

    assert keys.find(folder, tmp_path / "key") == keys.find(folder)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot read"), ("hunter2", "at least 32"), ("x" * 5000, "4 KiB")]
)
def test_a_bad_key_file_is_refused_without_being_shown(folder, tmp_path, content, cause):
    if content:
        (tmp_path / "key").write_text(content)

    with pytest.raises(InputError, match=cause) as error:
        keys.find(folder, tmp_path / "key")
    assert "hunter2" not in str(error.value)
